"""Azure has no imitation, so its real provider only validates."""

import json
import subprocess

import pytest
from support import ON_PRIVATE_HOST, output, require
from support.terraform import AZURE_SUBNET

from jobqueue import TerraformCluster
from jobqueue.backends.terraform.azure import Azure
from jobqueue.backends.terraform.cloud import SchedulerHost

GROUP = AZURE_SUBNET.partition("/virtualNetworks")[0]
HOST = SchedulerHost(["127.0.0.1", "10.1.2.3", "172.17.0.1"], 8786)


def azure(**more):
    options = {"cloud": "azure", "instance_type": "Standard_D4s_v5", "subnet": AZURE_SUBNET, **more}
    cluster = TerraformCluster.unstarted(**options)
    cloud = Azure(cluster.options, cluster.tag)
    cloud.shared = {
        "location": "westeurope",
        "members": f"{GROUP}/applicationSecurityGroups/{cluster.tag}",
        "firewall": f"{GROUP}/networkSecurityGroups/{cluster.tag}",
    }
    return cloud


def machine(**more):
    cloud = azure(**more)
    return cloud.files(cloud.options, f"{cloud.tag}-0", "true")


def network(host, **more):
    cloud = azure(**more)
    return {"main.tf.json": {**cloud.provider(cloud.tag), **cloud.network(host)}}


def test_the_configurations_pass_validate(tofu, tmp_path):
    require(ON_PRIVATE_HOST, "a host that reaches no cloud: see ci/with-schedulers")
    image = GROUP.replace("Network", "Compute") + "/images/analysis"
    configurations = {
        "network": network(HOST),
        "contact": network(SchedulerHost([], 1, True, ("10.0.0.1/32",)), region="westeurope"),
        "usual": machine(),
        "spot": machine(spot=True, disk="100GB", image=image),
    }
    modules = {}  # of one root, so that the provider loads once
    for name, files in configurations.items():
        modules[name] = {"source": f"./{name}", **files.get("jobqueue.tfvars.json", {})}
        (tmp_path / name).mkdir()
        for file, content in files.items():
            (tmp_path / name / file).write_text(json.dumps(content))
    (tmp_path / "main.tf.json").write_text(json.dumps({"module": modules}))
    output("tofu", "init", cwd=tmp_path)
    done = subprocess.run(["tofu", "validate", "-json"], cwd=tmp_path, capture_output=True)
    assert json.loads(done.stdout)["diagnostics"] == []


@pytest.mark.parametrize(
    ("address_space", "own"),
    [(["fd00::/48", "10.1.0.0/16"], ["10.1.2.3/32"]), (["10.2.0.0/16"], [])],
)
def test_the_scheduler_is_inside_by_its_addresses_in_the_network(
    tofu, tmp_path, address_space, own
):
    text = json.dumps({"locals": {**azure().network(HOST)["locals"], "space": address_space}})
    looked_up = "data.azurerm_virtual_network.joined.address_space"
    (tmp_path / "main.tf.json").write_text(text.replace(looked_up, "local.space"))
    answer = output("tofu", "console", input="jsonencode(local.own)", cwd=tmp_path)
    assert json.loads(json.loads(answer)) == own


def test_only_members_are_let_in_and_no_machine_has_a_public_address():
    rules = azure().network(HOST)["resource"]["azurerm_network_security_rule"]
    in_order = sorted(rules, key=lambda name: rules[name]["priority"])
    assert [(name, rules[name]["access"]) for name in in_order] == [
        ("machines", "Allow"),
        ("scheduler", "Allow"),
        ("others", "Deny"),
    ]
    assert "public_ip" not in json.dumps(machine())


def test_an_arm_machine_gets_an_arm_image():
    assert '"server-arm64"' in json.dumps(machine(instance_type="Standard_D4ps_v5"))
    assert '"server"' in json.dumps(machine())
