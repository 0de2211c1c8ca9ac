"""The manifests on a real API server and its controllers. There is no node, so no pod starts."""

import os
import secrets
import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from .deployment import copy_infra, find_program
from .namespaces import USER_ID, run_command
from .watching import wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def infra(tmp_path_factory):
    return copy_infra(tmp_path_factory.mktemp("kubernetes") / "infra")


@pytest.fixture(scope="module")
def api(infra):
    """Uses the S3 server's certificate, which is valid for 127.0.0.1."""
    directory, token, port = infra / "secrets", secrets.token_hex(16), find_free_port()
    url, etcd_url = f"https://127.0.0.1:{port}", f"http://127.0.0.1:{find_free_port()}"
    (directory / "tokens").write_text(f"{token},admin,1,system:masters")
    configuration = {
        "clusters": [{"name": "a", "cluster": {"server": url, "certificate-authority": "s3.crt"}}],
        "users": [{"name": "a", "user": {"token": token}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    }
    (directory / "kubeconfig").write_text(yaml.safe_dump(configuration))
    client = httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {token}"},
        verify=ssl.create_default_context(cafile=directory / "s3.crt"),
        trust_env=False,
        timeout=60,
    )

    def is_ready():
        with suppress(httpx.TransportError):
            return client.get("/readyz").is_success

    with ExitStack() as stack:

        def start_program(name, options):
            log = stack.enter_context((directory / f"{name}.log").open("w"))
            command = [find_program(name), *options.split()]
            process = stack.enter_context(subprocess.Popen(command, cwd=directory, stderr=log))
            stack.callback(process.kill)
            return process

        start_program(
            "etcd",
            f"--listen-client-urls={etcd_url} --advertise-client-urls={etcd_url} "
            "--listen-peer-urls=http://127.0.0.1:0",
        )
        server = start_program(
            "kube-apiserver",
            f"--etcd-servers={etcd_url} --bind-address=127.0.0.1 --secure-port={port} "
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
            "--tls-cert-file=s3.crt --tls-private-key-file=s3.key --token-auth-file=tokens "
            "--authorization-mode=RBAC --service-account-issuer=test "
            "--service-account-key-file=tls.crt --service-account-signing-key-file=tls.key "
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        wait_until(lambda: is_ready() or server.poll() is not None, "the API server")
        assert server.poll() is None, (directory / "kube-apiserver.log").read_text()[-3000:]
        start_program(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 "
            "--controllers=deployment,replicaset,serviceaccount",
        )
        yield client
        client.close()


def build_resources(infra, **changes):
    variant = shutil.copytree(infra, infra.with_name(secrets.token_hex(4)))
    file = variant / "kustomization.yaml"
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | changes))
    return list(yaml.safe_load_all(run_command(find_program("kustomize"), "build", variant)))


def apply_resource(api, resource, **parameters):
    """As `kubectl apply --server-side`, which refuses unknown fields."""
    version, metadata = resource["apiVersion"], resource["metadata"]
    path = f"/apis/{version}" if "/" in version else f"/api/{version}"
    kinds = api.get(path).json()["resources"]
    plural = min(kind["name"] for kind in kinds if kind["kind"] == resource["kind"])
    path += f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
    response = api.patch(
        f"{path}/{plural}/{metadata['name']}",
        json=resource,
        headers={"Content-Type": "application/apply-patch+yaml"},
        params={"fieldManager": "test", "fieldValidation": "Strict"} | parameters,
    )
    assert response.is_success, response.json()["message"]
    assert "Warning" not in response.headers, response.headers["Warning"]


def apply_builtin_resources(api, resources):
    for resource in resources:
        if resource["kind"] != "RayCluster":
            apply_resource(api, resource)


def list_pod_specs(resources):
    for resource in resources:
        if resource["kind"] == "Deployment":
            yield resource["spec"]["template"]["spec"]
        elif resource["kind"] == "RayCluster":
            groups = resource["spec"]["headGroupSpec"], *resource["spec"]["workerGroupSpecs"]
            yield from (group["template"]["spec"] for group in groups)


def test_a_new_image_tag_replaces_the_dask_pods(api, infra):
    def list_images():
        pods = api.get("/api/v1/namespaces/drpipe/pods").json()["items"]
        return sorted(pod["spec"]["containers"][0]["image"] for pod in pods if is_dask(pod))

    def is_dask(pod):  # the others roll, which needs a node on which new pods become ready
        return pod["metadata"]["labels"]["app"].startswith("dask")

    for tag in ("1", "2"):
        images = [{"name": "drpipe", "newTag": tag}]
        apply_builtin_resources(api, resources := build_resources(infra, images=images))
        wait_until(lambda tag=tag: list_images() == [f"drpipe:{tag}"] * 5, f"pods with tag {tag}")
    pods = api.get("/api/v1/namespaces/drpipe/pods").json()["items"]
    assert {"prefect-worker", "serve"} < {pod["metadata"]["labels"]["app"] for pod in pods}
    [ray] = [resource for resource in resources if resource["kind"] == "RayCluster"]
    assert ray["spec"]["upgradeStrategy"] == {"type": "Recreate"}


@pytest.mark.parametrize("components", [[], ["kubernetes/s3"]])
def test_every_pod_is_valid_and_meets_the_restricted_standard(api, infra, components):
    """But for the init container that takes ownership of the workspace."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": "restricted", "labels": labels}
    apply_resource(api, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    account = "/api/v1/namespaces/restricted/serviceaccounts/default"
    wait_until(lambda: api.get(account).is_success, "the service account")
    resources = build_resources(infra, components=components)
    assert ("claimName" in str(resources)) != bool(components)
    specs = list(list_pod_specs(resources))
    assert len(specs) == 8
    metadata = {"name": "pod", "namespace": "restricted"}
    for spec in specs:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        if "initContainers" in spec:
            with pytest.raises(AssertionError, match="violates PodSecurity"):
                apply_resource(api, pod, dryRun="All")
            del spec["initContainers"]
        apply_resource(api, pod, dryRun="All")


def test_the_ray_cluster_fits_the_schema_of_kuberay(api, infra):
    if not (path := os.environ.get("DRPIPE_TEST_KUBERAY_CRD")):
        pytest.skip("no package has KubeRay's CRD: set DRPIPE_TEST_KUBERAY_CRD to the file")
    definition = yaml.load(Path(path).read_text(), yaml.CSafeLoader)
    api.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition)
    wait_until(lambda: api.get("/apis/ray.io/v1").is_success, "the CRD")
    for components in [], ["kubernetes/s3"]:
        resources = build_resources(infra, components=components)
        [ray] = [resource for resource in resources if resource["kind"] == "RayCluster"]
        apply_resource(api, resources[0])  # the namespace
        apply_resource(api, ray)
    ray["spec"]["upgradeStrategy"] = "Recreate"
    with pytest.raises(AssertionError, match="upgradeStrategy"):
        apply_resource(api, ray)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a directory's owner")
@pytest.mark.parametrize(("owner", "expected_owner"), [(0, USER_ID), (1234, 1234)])
def test_the_init_container_takes_only_a_volume_that_root_owns(
    infra, tmp_path, owner, expected_owner
):
    specs = list_pod_specs(build_resources(infra))
    [container] = [container for spec in specs for container in spec.get("initContainers", [])]
    (volume := tmp_path / "volume").mkdir()
    os.chown(volume, owner, owner)
    capabilities = container["securityContext"]["capabilities"]["add"]
    command = [argument.replace("/workspace", str(volume)) for argument in container["args"]]
    run_command("setpriv", f"--bounding-set=-all,+{',+'.join(capabilities).lower()}", *command)
    assert volume.stat().st_uid == expected_owner
