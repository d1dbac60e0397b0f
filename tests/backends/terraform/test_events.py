import json

from hypothesis import given
from hypothesis import strategies as st

from jobqueue.backends.terraform.events import Transcript


def event(kind, message, **more):
    return json.dumps({"type": kind, "@message": message, **more})


def diagnostic(severity, summary, detail, **more):
    content = {"severity": severity, "summary": summary, "detail": detail, **more}
    return event("diagnostic", f"{severity.title()}: {summary}", diagnostic=content)


def test_progress_is_the_latest_word_on_a_resource():
    transcript = Transcript()
    transcript.add(event("apply_start", "aws_instance.machine: Creating..."))
    transcript.add(event("apply_progress", "aws_instance.machine: Still creating... [10s elapsed]"))
    transcript.add(event("provision_progress", "a provisioner's chatter"))
    assert transcript.progress == "aws_instance.machine: Still creating... [10s elapsed]"


def test_the_complaint_has_each_error_once_with_its_place_and_no_warning():
    transcript, place = Transcript(), {"filename": "main.tf", "start": {"line": 3}}
    transcript.add("a line from a wrapper")
    logged = transcript.add(diagnostic("warning", "Deprecated", "Use another."))
    for _ in range(2):
        transcript.add(diagnostic("error", "No capacity", "Try later.", range=place))
    assert transcript.complaint == "Error: No capacity (main.tf, line 3)\nTry later."
    assert logged == "Warning: Deprecated\nUse another."


def test_without_diagnostics_the_complaint_is_what_it_printed():
    transcript = Transcript()
    assert transcript.add("panic: out of memory") == transcript.complaint == "panic: out of memory"


def test_a_long_word_of_base64_is_hidden():
    line = diagnostic(
        "error", "local-exec provisioner error", "Output:\n" + "H4sI+/" * 50 + "\nEND"
    )
    assert Transcript().add(line) == "Error: local-exec provisioner error\nOutput:\n(hidden)\nEND"


KEYS = st.sampled_from(["severity", "detail", "range", "filename", "start", "line", "value"])
ANY = st.recursive(
    st.none() | st.integers() | st.text() | st.just("error"),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)
KINDS = st.sampled_from(["diagnostic", "outputs", "apply_start"])
EVENTS = st.builds(event, KINDS, ANY, diagnostic=ANY, outputs=ANY)


@given(st.text() | ANY.map(json.dumps) | EVENTS)
def test_any_line_gives_text(line):
    transcript = Transcript()
    assert isinstance(transcript.add(line) + transcript.complaint + transcript.progress, str)
