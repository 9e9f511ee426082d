"""The chart's objects for KEDA, the Prometheus operator, the Gateway API and GKE, against their own schemas."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.deploy.kubernetes import CHART, helm, objects
from tests.support.programs import npm_package

pytestmark = pytest.mark.deploy

EVERYTHING = Path(__file__).with_name("everything.yaml")
SCHEMAS = {
    "keda.sh": ("keda", "2.0.0"),
    "monitoring.coreos.com": ("prometheus-operator", "6.0.0"),
    "gateway.networking.k8s.io": ("gateway-api", "2.0.0"),
    "networking.gke.io": ("gke", "4.6.2"),
}
ON_GKE = "--api-versions=networking.gke.io/v1/GCPBackendPolicy"


def rendered(*arguments, release="baton"):
    return objects(helm("template", release, CHART, "-f", EVERYTHING, *arguments))


def custom_objects(release):
    return [each for each in release.values() if each["apiVersion"].partition("/")[0] in SCHEMAS]


def problems_of(resources):
    packages = (SCHEMAS[each["apiVersion"].partition("/")[0]] for each in resources)
    folders = [str(npm_package(f"@kubernetes-models/{name}", version)) for name, version in packages]
    command = ["node", Path(__file__).with_name("check_schemas.mjs")]
    return json.loads(
        subprocess.check_output(command, input=json.dumps([*zip(folders, resources, strict=True)]), text=True)
    )


def test_every_custom_object_fits_its_schema():
    resources = custom_objects(rendered()) + custom_objects(rendered(ON_GKE))
    kinds = {"ScaledObject", "PodMonitor", "PrometheusRule", "HTTPRoute", "GCPBackendPolicy", "HealthCheckPolicy"}
    assert {each["kind"] for each in resources} == kinds
    assert problems_of(resources) == []


def test_the_check_finds_a_wrong_type_and_a_misspelled_field():
    scaled = rendered()["ScaledObject", "baton-small-decode"]
    changed = [scaled | {"spec": scaled["spec"] | change} for change in ({"minReplicaCount": "1"}, {"minReplicas": 1})]
    wrong_type, misspelled = problems_of(changed)
    assert "minReplicaCount" in wrong_type
    assert misspelled == "ScaledObject: spec.minReplicas is not in the schema"


@pytest.mark.parametrize(
    ("arguments", "is_gke"),
    [
        ([], False),
        ([ON_GKE], True),
        (["--set=httpRoute.provider=gke"], True),
        ([ON_GKE, "--set=httpRoute.provider=standard"], False),
    ],
)
def test_gke_gets_a_backend_policy_in_place_of_timeouts(arguments, is_gke):
    by_kind = {each["kind"]: each for each in custom_objects(rendered(*arguments))}
    (rule,) = by_kind["HTTPRoute"]["spec"]["rules"]
    assert ("timeouts" not in rule, "GCPBackendPolicy" in by_kind) == (is_gke, is_gke)


def test_keda_admits_the_longest_names():
    """KEDA's webhook refuses a ScaledObject whose own name, or whose HPA's name, is too long for a label."""
    release = rendered(f"--set=models[1].name={'m' * 20}", release="a" * 30)
    scaled = [each for (kind, _), each in release.items() if kind == "ScaledObject"]
    names = [each["spec"]["advanced"]["horizontalPodAutoscalerConfig"]["name"] for each in scaled]
    assert max(map(len, names)) > 63 - len("keda-hpa-")
    assert all(len(name) <= 63 for name in [*names, *(each["metadata"]["name"] for each in scaled)])


def test_keda_admits_an_upgrade_from_an_hpa():
    """KEDA's webhook refuses a Deployment that has another HPA, unless that HPA has this annotation."""
    before, after = (rendered(f"--set=media.autoscaling.mode={mode}") for mode in ("hpa", "keda"))
    own = before["HorizontalPodAutoscaler", "baton-ears-transcribe-hpa"]["metadata"]
    assert own["annotations"]["validations.keda.sh/hpa-ownership"] == "false"
    kedas = after["ScaledObject", "baton-ears-transcribe"]["spec"]["advanced"]["horizontalPodAutoscalerConfig"]
    assert kedas["name"] != own["name"]  # or Helm would delete KEDA's HPA as the chart's old one
