from types import SimpleNamespace

import pytest
from support import ON_PRIVATE_HOST, require
from support.terraform import recording_program

from jobqueue import OptionError, TerraformCluster
from jobqueue.backends.terraform.cloud import SchedulerHost


def test_a_scheduler_on_loopback_is_refused_without_running_terraform(tmp_path):
    require(ON_PRIVATE_HOST, "a host that reaches no cloud: see ci/with-schedulers")
    program, calls = recording_program(tmp_path)
    options = {"cloud": "aws", "instance_type": "t3.small", "program": program}
    with pytest.raises(OptionError, match="contact_address"):
        TerraformCluster(**options, scheduler_options={"host": "127.0.0.1"})
    assert not calls()


@pytest.mark.parametrize(
    ("contact", "let_in"),
    [("10.8.0.2:8786", ("10.8.0.2/32",)), ("tls://1.2.3.4:8786", ()), ("127.0.0.1:8786", ())],
)
def test_a_contact_address_is_let_in_only_if_it_is_private(contact, let_in):
    address = "tls://127.0.0.1:8786"
    scheduler = SimpleNamespace(address=address, listen_address=address, contact_address=contact)
    assert SchedulerHost.of(scheduler) == SchedulerHost(["127.0.0.1"], 8786, True, let_in)
