"""deploy/, the release workflow and /metrics, against helm, promtool, actionlint and schemas."""

import json
import re
import shutil
import subprocess

import kubernetes_validate
import pytest
import requests
import yaml
from conftest import BINARY, FIXTURES, ROOT, environment, serve, tool
from fleet import key_of

CHART = ROOT / "deploy/helm"
EVERYTHING = "monitoring.enabled=true,secrets.tenants=t,secrets.metricsKey=m,secrets.redis=r"
EVERYTHING += ",secrets.hub=h"
OPEN = "noAuth=true"
COMMIT = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
SEVERAL = OPEN + "".join(
    f",models[{at}].id=gpt2,models[{at}].name=m{at},models[{at}].revision={COMMIT}" for at in (0, 1)
)
VARIANTS = [
    SEVERAL,
    OPEN,
    EVERYTHING + ",tracing.endpoint=http://otel:4318,secrets.tracing=t",
    "gpu=true,autoscaling.metric=queue,secrets.apiKey=k,args={--max-batch=8},drain.delaySeconds=0",
    "canaryOf=stable,env[0].name=INFERENCER_API_KEY,env[0].value=b,networkPolicy.from=null",
]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def passes(*command, **options):
    outcome = run(*command, **options)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


def render(settings=OPEN, release="llm"):
    command = [tool("helm"), "template", release, CHART, "--namespace", "ai", "--set", settings]
    return [document for document in yaml.safe_load_all(passes(*command)) if document]


def spec(documents, kind):
    return next(document["spec"] for document in documents if document["kind"] == kind)


@pytest.mark.parametrize("settings", VARIANTS)
def test_the_chart_lints_and_fits_the_kubernetes_schemas(settings):
    passes(tool("helm"), "lint", "--strict", CHART, "--set", settings)
    # Kubernetes has no schemas for the Prometheus Operator's two kinds.
    built_in = [one for one in render(settings) if "coreos" not in one["apiVersion"]]
    assert len(built_in) >= 3
    for document in built_in:
        kubernetes_validate.validate(document, "1.37", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(built_in[0] | {"spek": {}}, "1.37", strict=True)


@pytest.mark.parametrize(
    "settings",
    [
        "model.revision=main",
        "model.id=other/model",
        "models[0].revision=main,models[0].id=a/b",
        "autoscaling.metric=gpu",
        "secrets.apiKey=k," + EVERYTHING,
        OPEN,
        "secrets.apikey=k",
        "secret=k",
        "tracing.endpoint=otel:4318",
        "image.tag=20261225",
        "image.pullSecrets={registry}",
    ],
)
def test_bad_values_are_named(settings):
    outcome = run(tool("helm"), "template", CHART, "--set", f"secrets.tenants=t,{settings}")
    assert outcome.returncode != 0 and settings.split("=")[0].split(".")[-1] in outcome.stderr


def test_the_chart_needs_a_key_or_no_auth():
    outcome = run(tool("helm"), "template", CHART)
    assert outcome.returncode != 0
    assert all(name in outcome.stderr for name in ("secrets.apiKey", "secrets.tenants", "noAuth"))


def started_without_a_model(folder, args, variables):
    """With no Model to load, a server that does start ends at once."""
    flags = [*args, "--port=0", "--model", folder]
    return run(BINARY, *flags, env=environment(variables))


def test_the_charts_no_auth_lets_the_server_listen_beyond_loopback(tmp_path):
    [server] = spec(render(), "Deployment")["template"]["spec"]["containers"]
    variables = {one["name"]: one["value"] for one in server["env"] if "AUTH" in one["name"]}
    outcome = started_without_a_model(tmp_path, server["args"], variables)
    assert "listening on http://0.0.0.0" in outcome.stderr


def test_the_images_defaults_do_not_open_the_server(tmp_path):
    settings = re.findall(r"(INFERENCER_\w+)=(\S+)", (ROOT / "deploy/Dockerfile").read_text())
    outcome = started_without_a_model(tmp_path, [], dict(settings))
    assert outcome.returncode == 2 and "--no-auth" in outcome.stderr


def test_the_service_monitor_sends_the_servers_metrics_key():
    documents = render(EVERYTHING)
    [server] = spec(documents, "Deployment")["template"]["spec"]["containers"]
    [variable] = [one for one in server["env"] if one["name"] == "INFERENCER_METRICS_KEY"]
    [endpoint] = spec(documents, "ServiceMonitor")["endpoints"]
    assert endpoint["authorization"]["credentials"] == variable["valueFrom"]["secretKeyRef"]
    keyless = render("monitoring.enabled=true,secrets.tenants=t")
    assert "authorization" not in spec(keyless, "ServiceMonitor")["endpoints"][0]


def test_a_gpu_scales_on_its_queue():
    variants = (OPEN, f"{OPEN},gpu=true")
    scalers = [spec(render(values), "HorizontalPodAutoscaler") for values in variants]
    assert [scaler["metrics"][0]["type"] for scaler in scalers] == ["Resource", "Pods"]


@pytest.mark.parametrize("url, port", [("http://otel:4318/", 4318), ("http://otel", 80)])
def test_tracing_sets_the_variables_and_opens_the_collectors_port(url, port):
    def variables(documents):
        [server] = spec(documents, "Deployment")["template"]["spec"]["containers"]
        return {one["name"]: one.get("value") for one in server["env"] if "OTEL" in one["name"]}

    documents = render(f"{OPEN},tracing.endpoint={url}")
    assert variables(documents)["OTEL_EXPORTER_OTLP_ENDPOINT"] == url and not variables(render())
    assert {"port": port} in spec(documents, "NetworkPolicy")["egress"][0]["ports"]


def test_the_pod_is_confined_and_gets_time_to_drain():
    pod = spec(render(f"{OPEN},gpu=true"), "Deployment")["template"]["spec"]
    assert pod["enableServiceLinks"] is False and pod["securityContext"]["runAsNonRoot"]
    for container in pod["initContainers"] + pod["containers"]:
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert container["resources"]["limits"].keys() == {"cpu", "memory", "nvidia.com/gpu"}
    [server] = pod["containers"]
    assert "--drain-timeout=60" in server["args"] and server["image"].endswith("-cuda")
    delay = server["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > delay + 60


def test_the_indexed_job_fits_the_schemas_and_is_confined_like_the_chart():
    document = yaml.safe_load((ROOT / "deploy/job.yaml").read_text())
    kubernetes_validate.validate(document, "1.37", strict=True)
    job, served = document["spec"], spec(render(), "Deployment")["template"]["spec"]
    pod = job["template"]["spec"]
    [shard], [server] = pod["containers"], served["containers"]
    for setting in ("securityContext", "enableServiceLinks", "automountServiceAccountToken"):
        assert pod[setting] == served[setting]
    for setting in ("image", "securityContext"):
        assert shard[setting] == server[setting]

    flags = dict(flag.split("=") for flag in shard["args"])
    assert flags["--shard"] == f"$(JOB_COMPLETION_INDEX)/{job['completions']}"
    assert "$(JOB_COMPLETION_INDEX)" in flags["--output"]
    # The API server refuses FailIndex without these three, which the schemas do not check.
    assert job["completionMode"] == "Indexed" and pod["restartPolicy"] == "Never"
    assert job["backoffLimitPerIndex"] > 0
    bad_input = {"containerName": shard["name"], "operator": "In", "values": [2]}
    assert {"action": "FailIndex", "onExitCodes": bad_input} in job["podFailurePolicy"]["rules"]
    assert "maxFailedIndexes" not in job


def test_a_canary_shares_traffic_but_not_metrics():
    stable, canary = render(EVERYTHING), render(EVERYTHING + ",canaryOf=llm", "new")

    def services_of(release):
        labels = spec(release, "Deployment")["template"]["metadata"]["labels"].items()
        services = [one for one in stable + canary if one["kind"] == "Service"]
        return {s["metadata"]["name"] for s in services if s["spec"]["selector"].items() <= labels}

    assert services_of(stable) == {"llm", "llm-metrics"}
    assert services_of(canary) == {"llm", "new-metrics"}


def test_the_pods_commands_run_and_pass_its_probes(tmp_path):
    pod = spec(render(), "Deployment")["template"]["spec"]
    [fetch], [server] = pod["initContainers"], pod["containers"]

    def variables(container):
        """But with this machine's Hub cache for the volume."""
        return {one["name"]: one["value"] for one in container["env"] if one["name"] != "HF_HOME"}

    folder = passes(BINARY, *fetch["args"], env=environment(variables(fetch)))
    assert folder.strip().endswith(variables(server)["INFERENCER_REVISION"])
    flags = [*server["args"], "--host=127.0.0.1", "--port=0"]
    with serve(tmp_path, *flags, variables=variables(server)) as url:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert requests.get(url + server[probe]["httpGet"]["path"]).status_code == 200


def test_a_pod_with_several_models_fetches_and_serves_them_all(tmp_path):
    template = spec(render(SEVERAL), "Deployment")["template"]
    [fetch], [server] = template["spec"]["initContainers"], template["spec"]["containers"]
    [item] = next(v for v in template["spec"]["volumes"] if v["name"] == "config")["downwardAPI"][
        "items"
    ]
    annotation = item["fieldRef"]["fieldPath"].split("'")[1]
    (tmp_path / item["path"]).write_text(template["metadata"]["annotations"][annotation])

    def variables(container):
        mount = next(m["mountPath"] for m in container["volumeMounts"] if m["name"] == "config")
        given = [one for one in container["env"] if one["name"] != "HF_HOME"]
        return {one["name"]: one["value"].replace(mount, str(tmp_path)) for one in given}

    assert passes(BINARY, *fetch["args"], env=environment(variables(fetch))).count(COMMIT) == 2
    flags = [*server["args"], "--host=127.0.0.1", "--port=0"]
    with serve(tmp_path, *flags, variables=variables(server)) as url:
        assert requests.get(url + "/health").json()["models"] == ["m0", "m1"]
        metrics = requests.get(url + "/metrics").text.replace("vllm:", "vllm_")
    passes(tool("promtool"), "check", "metrics", input=metrics)


def test_the_dockerfile_copies_a_whole_package(tmp_path):
    copies = re.findall(r"^COPY (?!--)(.+) (\S+)$", (ROOT / "deploy/Dockerfile").read_text(), re.M)
    allowed = (ROOT / "deploy/Dockerfile.dockerignore").read_text().splitlines()
    for sources, target in copies:
        (tmp_path / target).mkdir(exist_ok=True)
        for source in sources.split():
            assert f"!{source}" in allowed
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, tmp_path / target, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, tmp_path / target)
    manifest = passes("cargo", "metadata", "--no-deps", "--format-version=1", cwd=tmp_path)
    kinds = {target["kind"][0] for target in json.loads(manifest)["packages"][0]["targets"]}
    assert {"bin", "lib", "custom-build"} <= kinds


@pytest.mark.parametrize("headers", [{}, key_of("scraper")])
def test_promtool_accepts_the_metrics_and_the_alerts_use_only_those(tmp_path, headers):
    flags = ["--model", FIXTURES / "tiny/plain", "--served-model-name", 'odd "name"\\']
    flags += ["--tenants", FIXTURES / "release/tenants.toml", "--metrics-key", "scraper-key"]
    with serve(tmp_path, *flags, "--response-cache-ttl", "60") as url:
        reply = requests.post(f"{url}/generate", json={"prompt": "a"}, headers=key_of("acme"))
        reply.raise_for_status()
        text = requests.get(f"{url}/metrics", headers=headers).text
    assert ("acme" in text) == bool(headers) and "vllm:num_requests_waiting{model_name=" in text
    # Its linter dislikes a colon in a name, but gateways need exactly these.
    passes(tool("promtool"), "check", "metrics", input=text.replace("vllm:", "vllm_"))
    remarks = run(tool("promtool"), "check", "metrics", input=text).stderr.splitlines()
    assert all(re.fullmatch(r"vllm:\w+ metric names should not contain ':'", r) for r in remarks)

    [group] = spec(render(EVERYTHING), "PrometheusRule")["groups"]
    expressions = " ".join(rule["expr"] for rule in group["rules"])
    names = set(re.findall(r"([\w:]+)\{", expressions)) - {"up"}
    assert len(names) >= 5 and names <= set(re.findall(r"^[\w:]+", text, re.M))
    assert all(label in text for label in re.findall(r'operation="\w+"', expressions))


def durations(operation, within):
    """60 a minute, of which `within` took at most 0.5 s and the rest 10 to 30 s."""
    counts = {"0.5": within, "10": within, "30": 60, "+Inf": 60}
    name = "inference_duration_seconds_bucket"
    return {(name, f'operation="{operation}",le="{le}"'): f"0+{n}x20" for le, n in counts.items()}


def test_each_alert_fires_for_its_own_cause_alone(tmp_path):
    healthy = {
        **durations("total", 58),
        **durations("first_token", 58),
        ("inference_requests_total", 'status="200"'): "0+200x20",
        ("inference_requests_total", 'status="429"'): "0+900x20",
        ("inference_requests_total", 'status="503"'): "0+1x20",
        # A burst and a short outage are no cause.
        ("vllm:num_requests_waiting", ""): "0+0x12 99 99 0+0x5",
        ("redis_circuit_open", ""): "0+0x12 1 1 0+0x5",
        ("tenants_file_rejected", ""): "0+0x20",
        ("up", ""): "1+0x20",
    }
    causes = {
        None: {},
        "InferenceSlow": durations("total", 55),
        "InferenceFirstTokenSlow": durations("first_token", 55),
        "InferenceErrors": {("inference_requests_total", 'status="503"'): "0+3x20"},
        "InferenceQueueDeep": {("vllm:num_requests_waiting", ""): "17+0x20"},
        "InferenceDown": {("up", ""): "0+0x20"},
        "InferenceWithoutRedis": {("redis_circuit_open", ""): "1+0x20"},
        "InferenceTenantsFileRejected": {("tenants_file_rejected", ""): "1+0x20"},
    }
    rules = spec(render(EVERYTHING), "PrometheusRule")
    assert {rule["alert"] for rule in rules["groups"][0]["rules"]} == causes.keys() - {None}

    def case(alert, cause):
        own = 'namespace="ai",service="llm-metrics"'
        series = [
            {"series": f"{name}{{{own},{labels}}}", "values": values}
            for (name, labels), values in (healthy | cause).items()
        ]
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": query, "eval_time": "15m", "exp_samples": firing}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    tests = {"rule_files": ["rules.yaml"], "tests": [case(*one) for one in causes.items()]}
    (tmp_path / "rules.yaml").write_text(yaml.dump(rules))
    (tmp_path / "tests.yaml").write_text(yaml.dump(tests))
    passes(tool("promtool"), "check", "rules", tmp_path / "rules.yaml")
    passes(tool("promtool"), "test", "rules", tmp_path / "tests.yaml")


def test_the_release_workflow_lints():
    workflows = sorted((ROOT / ".github/workflows").iterdir())
    passes(tool("actionlint"), "-shellcheck", tool("shellcheck"), *workflows)
