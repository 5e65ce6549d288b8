//! The chart on a real API server. The test stands in for the kubelet: it runs each pod's containers as the chart wrote
//! them, as processes with their volumes mounted and with their service account's token.

use std::io::Write;
use std::process::Stdio;

use hatchway_client::Client;
use hatchway_policy::route::State;
use hatchway_policy::{Protocol, SandboxId, Substrate};
use hatchway_testkit::postgres::{self, Postgres};
use hatchway_testkit::process::{self, Started};
use hatchway_testkit::{App, Up, until};
use serde_json::{Value, json};

use crate::{output, sh, source, up_alone};

const OPERATOR_KEY: &str = "an-operators-key-of-at-least-32-characters";
const SERVICE: &str = "hatchway-control.system.svc";
const ADDRESS: &str = "127.0.1.1";

struct Cluster {
    _servers: [Started; 2],
    up: Up,
}

/// A pod's containers, as they run.
struct Running {
    uid: String,
    containers: Vec<Started>,
}

impl Cluster {
    async fn start() -> Self {
        let mut up = up_alone().await;
        up.process.interrupt();
        let dir = up.path("").display().to_string();
        sh(&format!("cd {dir}; openssl genrsa -out accounts.key; echo admin,admin,admin,system:masters > users.csv"));
        let start = |line: String| {
            let mut words = line.split_whitespace();
            let program = words.next().unwrap();
            let mut command = process::command(source("target/kube/bin").join(program));
            Started::spawn(command.args(words).current_dir(&dir), &up.path(&format!("{program}.out")))
        };
        let servers = [
            "etcd --unsafe-no-fsync".into(),
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --advertise-address=192.0.2.1
             --endpoint-reconciler-type=none --authorization-mode=RBAC --token-auth-file=users.csv
             --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=accounts.key
             --service-account-signing-key-file=accounts.key --service-cluster-ip-range=10.96.0.0/16
             --shutdown-watch-termination-grace-period=1s"
                .into(),
        ];
        let cluster = Self { _servers: servers.map(start), up };
        cluster.configure("admin", "admin");
        until("the API server is ready", async || {
            cluster.tool("kubectl", "get --raw /readyz").output().unwrap().status.success()
        })
        .await;
        cluster
    }

    fn configure(&self, name: &str, token: &str) -> String {
        let (server, file) = (
            json!({ "server": "https://localhost:6443", "certificate-authority": self.up.path("certs/apiserver.crt") }),
            self.up.path(name),
        );
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "own",
            "clusters": [{ "name": "own", "cluster": server }],
            "users": [{ "name": "own", "user": { "token": token.trim() } }],
            "contexts": [{ "name": "own", "context": { "cluster": "own", "user": "own" } }],
        });
        std::fs::write(&file, config.to_string()).unwrap();
        file.display().to_string()
    }

    fn tool(&self, program: &str, words: &str) -> std::process::Command {
        let mut command = process::command(source("target/kube/bin").join(program));
        command.args(words.split_whitespace()).env("KUBECONFIG", self.up.path("admin")).env("HOME", self.up.path(""));
        command.current_dir(self.up.path(""));
        command
    }

    fn kubectl(&self, words: &str) -> String {
        output(&mut self.tool("kubectl", words))
    }

    fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).unwrap()
    }

    fn create(&self, namespace: &str, name: &str, template: &Value) -> Value {
        let [labels, annotations] = ["labels", "annotations"].map(|field| &template["metadata"][field]);
        let metadata = json!({ "name": name, "namespace": namespace, "labels": labels, "annotations": annotations });
        let mut pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"] });
        // One that is on no node is deleted at once.
        pod["spec"]["nodeName"] = json!("node");
        let mut kubectl =
            self.tool("kubectl", "create -o json -f -").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        kubectl.stdin.take().unwrap().write_all(pod.to_string().as_bytes()).unwrap();
        serde_json::from_slice(&kubectl.wait_with_output().unwrap().stdout).unwrap()
    }

    async fn deploy(&self, part: &str, name: &str, address: &str) -> Running {
        let template = &self.get(&format!("-n system deployment hatchway-{part}"))["spec"]["template"];
        self.run(&self.create("system", name, template), address).await
    }

    fn token(&self, pod: &Value, flags: &str) -> String {
        let [namespace, name, account] =
            [&pod["metadata"]["namespace"], &pod["metadata"]["name"], &pod["spec"]["serviceAccountName"]].map(text);
        self.kubectl(&format!(
            "create token {account} -n {namespace} --bound-object-kind=Pod --bound-object-name={name} {flags}"
        ))
    }

    /// Fills a directory with what a volume, or one source of a projected one, holds.
    fn fill(&self, pod: &Value, volume: &Value, dir: &std::path::Path) {
        std::fs::create_dir_all(dir).unwrap();
        let namespace = text(&pod["metadata"]["namespace"]);
        volume["projected"]["sources"].as_array().into_iter().flatten().for_each(|source| self.fill(pod, source, dir));
        if let Some(audience) = volume["serviceAccountToken"]["audience"].as_str() {
            std::fs::write(
                dir.join(text(&volume["serviceAccountToken"]["path"])),
                self.token(pod, &format!("--audience={audience}")),
            )
            .unwrap();
        }
        for kind in ["secret", "configMap"] {
            let name = volume[kind]["secretName"]
                .as_str()
                .or(volume[kind]["name"].as_str())
                .filter(|name| *name != "kube-root-ca.crt");
            let data =
                name.map(|name| self.get(&format!("-n {namespace} {kind} {name}"))["data"].clone()).unwrap_or_default();
            for (key, value) in data.as_object().into_iter().flatten() {
                let contents = if kind == "secret" {
                    sh(&format!("echo {} | base64 -d", text(value)))
                } else {
                    text(value).into()
                };
                std::fs::write(dir.join(key), contents).unwrap();
            }
        }
    }

    async fn run(&self, pod: &Value, address: &str) -> Running {
        let (uid, spec) = (text(&pod["metadata"]["uid"]), &pod["spec"]);
        let dir = self.up.path(uid);
        for volume in spec["volumes"].as_array().unwrap() {
            self.fill(pod, volume, &dir.join(text(&volume["name"])));
        }
        std::fs::copy(self.configure("own", &self.token(pod, "")), dir.join("kubeconfig")).unwrap();
        std::fs::write(dir.join("hosts"), format!("127.0.0.1 localhost {SERVICE}\n")).unwrap();
        let user = &spec["securityContext"]["runAsUser"];
        sh(&format!("chmod 755 {} {0}/certs; chown -R {user} {}", self.up.path("").display(), dir.display()));

        let mut containers = Vec::new();
        for container in spec["containers"].as_array().unwrap() {
            // Its own mounts, over a root of its own in which the image's program is.
            let root = dir.join(format!("root-{}", text(&container["name"]))).display().to_string();
            let mut script = format!("mkdir {root}; mount -t tmpfs root {root}; cd {root}; mkdir -p etc image");
            let mut mounts = vec![(dir.join("hosts").display().to_string(), "/etc/hosts")];
            script +=
                "; touch etc/hosts; for each in usr proc dev tmp; do mkdir $each; mount --rbind /$each $each; done
                ln -s usr/bin usr/lib usr/lib64 .; mkdir upper work";
            script += "; touch upper/hatchway; mount -t overlay -o lowerdir=/usr/bin,upperdir=upper,workdir=work image usr/bin";
            mounts.push((self.up.programs.hatchway.display().to_string(), "/usr/bin/hatchway"));
            for mount in container["volumeMounts"].as_array().unwrap() {
                script += &format!("; mkdir -p .{}", text(&mount["mountPath"]));
                mounts.push((dir.join(text(&mount["name"])).display().to_string(), text(&mount["mountPath"])));
            }
            mounts.iter().for_each(|(from, to)| script += &format!("; mount --bind {from} .{to}"));
            script += &format!("; exec chroot --userspec={user}:{user} . \"$@\"");

            let mut command = process::command("unshare");
            command.args(["--mount", "sh", "-ec", &script, "sh"]).env("KUBECONFIG", dir.join("kubeconfig"));
            let variables: Vec<_> = container["env"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|variable| {
                    let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                        Some("metadata.uid") => uid.into(),
                        Some("status.podIP") => address.into(),
                        Some(_) => text(&pod["metadata"]["labels"]["hatchway/sandbox"]).into(),
                        None => std::fs::read_to_string(
                            dir.join("secret").join(text(&variable["valueFrom"]["secretKeyRef"]["key"])),
                        )
                        .unwrap(),
                    };
                    (text(&variable["name"]), value)
                })
                .collect();
            let expand = |word: &Value| {
                variables.iter().fold(text(word).replace("$$", "$"), |word, (name, value)| {
                    word.replace(&format!("$({name})"), value)
                })
            };
            let entrypoint =
                Some(&container["command"]).filter(|it| it.is_array()).cloned().unwrap_or(json!(["hatchway"]));
            command.args(
                [&entrypoint, &container["args"]].into_iter().flat_map(|words| words.as_array().unwrap()).map(expand),
            );
            containers.push(
                Started::ready::<Value>(
                    command.envs(variables.iter().cloned()),
                    &self.up.path(&format!("{}.log", text(&container["name"]))),
                )
                .await
                .0,
            );
        }
        let (namespace, name) = (text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]));
        let status = json!({ "status": { "phase": "Running", "podIP": address, "conditions": [{ "type": "Ready", "status": "True" }] } });
        self.kubectl(&format!("patch pod {name} -n {namespace} --subresource=status -p {status}"));
        Running { uid: uid.into(), containers }
    }

    async fn serving(&self, id: &str, pod: &Running) -> App {
        let (id, substrate): (SandboxId, _) =
            (id.parse().unwrap(), Substrate::Kubernetes { pod_uid: pod.uid.parse().unwrap() });
        let placed = async || self.up.operator.sandbox(&id).await.ok()?.execution;
        until("it is registered", async || placed().await.is_some_and(|execution| execution.substrate == substrate))
            .await;
        self.up.reach(id.as_str(), [8000, 0], Default::default()).await
    }

    /// Why control refuses a netgtw with this token.
    fn refusal(&self, token: &str, uid: &str) -> String {
        std::fs::write(self.up.path("stranger.token"), token).unwrap();
        let flags = format!(
            "netgtw --control=https://localhost:7400 --name=pod-{uid} --state-dir=stranger --control-ca-file=ca.pem --service-account-token-file=stranger.token"
        );
        let mut netgtw = process::command("timeout");
        netgtw.arg("20").arg(&self.up.programs.hatchway).args(flags.split(' ')).current_dir(self.up.path(""));
        String::from_utf8(netgtw.output().unwrap().stderr).unwrap()
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[tokio::test]
async fn the_chart_applies_its_roles_suffice_and_each_pod_is_an_execution_of_its_own() {
    let (mut cluster, postgres) = (Cluster::start().await, Postgres::start());
    for namespace in ["system", "sandboxes", "rivals", "unmapped"] {
        cluster.kubectl(&format!("create namespace {namespace}"));
        cluster.kubectl(&format!("label namespace {namespace} pod-security.kubernetes.io/enforce=restricted"));
        cluster.kubectl(&format!("create serviceaccount default -n {namespace}"));
    }
    let secrets = format!(
        "--from-literal=database={} --from-file=up/control/secret --from-literal=operator.key={OPERATOR_KEY}",
        postgres::database(postgres.dir())
    );
    cluster.kubectl(&format!("create secret generic hatchway-control -n system {secrets}"));
    cluster.kubectl("create secret tls hatchway-tls -n system --cert=up/tls/cert.pem --key=up/tls/key.pem");
    let values = "image=hatchway,domain=hatchway.localhost,namespaces.sandboxes=acme,namespaces.rivals=other,example.namespace=sandboxes";
    let chart = format!("hatchway {} -n system --set {values}", source("deploy/helm/hatchway").display());
    output(&mut cluster.tool("helm", &format!("install {chart}")));
    assert!(
        output(&mut cluster.tool("helm", &format!("template {chart},proxy.issuer.name=own")))
            .contains("kind: Certificate")
    );

    let control = cluster.deploy("control", "control", "127.0.0.2").await;
    let ca = std::fs::read_to_string(cluster.up.path(&format!("{}/state/state/ca.pem", control.uid))).unwrap();
    std::fs::write(cluster.up.path("ca.pem"), &ca).unwrap();
    cluster.up.operator = Client::new("https://localhost:7400", Some(&ca), &OPERATOR_KEY.into()).unwrap();
    cluster.up.running.https = "127.0.0.1:8443".parse().unwrap();
    let (cluster, operator) = (&cluster, &cluster.up.operator);
    let key =
        operator.create_api_key(&serde_json::from_value(json!({ "role": "orchestrator" })).unwrap()).await.unwrap().key;
    cluster
        .kubectl(&format!("create secret generic hatchway-orchestrator -n system --from-literal=key={}", key.expose()));
    for namespace in ["system", "sandboxes", "rivals"] {
        cluster.kubectl(&format!("create configmap hatchway-ca -n {namespace} --from-file=ca.pem"));
    }
    let (_proxy, first) =
        (cluster.deploy("proxy", "proxy", "127.0.0.3").await, cluster.deploy("kube", "kube-1", "127.0.0.4").await);

    let mut template = cluster.get("-n sandboxes pod example");
    cluster.kubectl("delete pod example -n sandboxes");
    let pod = cluster.create("sandboxes", "example", &template);
    let running = cluster.run(&pod, ADDRESS).await;
    let app = cluster.serving("example", &running).await;
    let (pinned, before) = (app.pinned(Protocol::Http).await, app.show().await);
    assert_eq!((pinned.get("/").await.generation(), before.tenant.as_str()), (1, "acme"));

    // A handover between controllers.
    let mut terminal = app.sandbox(&cluster.up).socket(hatchway_api::guest::Operation::Watch).await.unwrap();
    futures_util::SinkExt::send(&mut terminal, r#"{"type": "watch", "path": "/run/hatchway"}"#.into()).await.unwrap();
    let mut told = async || futures_util::StreamExt::next(&mut terminal).await.unwrap().unwrap().to_string();
    assert!(told().await.contains("watching"));
    drop(first);
    let second = cluster.deploy("kube", "kube-2", "127.0.0.4").await;
    until("it has taken over", async || app.show().await.owner == Some(format!("pod-{}", second.uid))).await;
    std::fs::create_dir(cluster.up.path(&format!("{}/run/made", running.uid))).unwrap();
    assert!(told().await.contains("made"), "and no rescan before it");
    assert_eq!((app.show().await.execution, pinned.get("/").await.generation()), (before.execution, 1));

    // Who may join, and as what.
    let stranger = cluster.create("unmapped", "stranger", &template);
    let own_token = cluster.token(&pod, "--audience=hatchway");
    for (token, uid, cause) in [
        (
            cluster.token(&stranger, "--audience=hatchway"),
            text(&stranger["metadata"]["uid"]),
            "not told to let unmapped:default join",
        ),
        (own_token.clone(), text(&stranger["metadata"]["uid"]), "only under the name"),
        (cluster.token(&pod, ""), &running.uid, "no live pod's token"),
        (cluster.kubectl("create token default -n sandboxes --audience=hatchway"), &running.uid, "no live pod's token"),
    ] {
        let refusal = cluster.refusal(&token, uid);
        assert!(refusal.contains(cause), "{refusal}");
    }

    // The same name and address again.
    let end = async |running: Running, name: &str| {
        let worker = format!("pod-{}", running.uid);
        running.containers.into_iter().rev().for_each(drop);
        cluster.kubectl(&format!("delete pod {name} -n sandboxes --force --grace-period=0"));
        until("it is forgotten", async || {
            operator.receivers().await.unwrap().iter().all(|it| it.name.as_str() != worker)
        })
        .await;
    };
    cluster.kubectl("delete pod example -n sandboxes --wait=false");
    until("it is drained", async || app.show().await.state == State::Draining).await;
    end(running, "example").await;
    assert_eq!(app.show().await.state, State::Paused);
    let again = cluster.run(&cluster.create("sandboxes", "example", &template), ADDRESS).await;
    cluster.serving("example", &again).await;
    assert_eq!(
        (app.visitor.get("/").await.generation(), pinned.get("/").await.outcome()),
        (2, (409, "stale_execution"))
    );

    // Another sandbox takes the address while no controller runs, so the old route still leads there.
    drop(second);
    again.containers.into_iter().rev().for_each(drop);
    template["metadata"]["labels"]["hatchway/sandbox"] = json!("squatter");
    let squatter = cluster.run(&cluster.create("sandboxes", "squatter", &template), ADDRESS).await;
    operator.update_sandbox(&app.id, &Default::default()).await.unwrap();
    assert_eq!(app.visitor.post("/").await.outcome(), (503, "unavailable"));
    let tunnels =
        hatchway_testkit::web::metric(&format!("http://{ADDRESS}:9090/metrics"), "hatchway_admissions_total", &[])
            .await;
    assert_eq!(tunnels, 0.0);
    let registration = json!({
        "replaces": 2, "worker": format!("pod-{}", squatter.uid), "substrate": { "kubernetes": { "pod_uid": again.uid } },
        "activation": "a", "endpoint": { "bridge_socket": "/a", "bridge_user": 0, "vmm_executable": "/a" },
    });
    let orchestrator = Client::new("https://localhost:7400", Some(&ca), &key).unwrap();
    let refusal = orchestrator.register(&app.id, &serde_json::from_value(registration).unwrap()).await.unwrap_err();
    assert!(refusal.to_string().contains("is in another pod"), "{refusal}");

    // What went while none ran is noticed, and another tenant's pod cannot take a sandbox by its label.
    cluster.kubectl("delete pod example -n sandboxes --force --grace-period=0");
    let _third = cluster.deploy("kube", "kube-3", "127.0.0.4").await;
    let squatting = cluster.serving("squatter", &squatter).await;
    until("it is retired", async || app.show().await.state == State::Paused).await;
    template["spec"]["containers"][0]["args"][6] = json!("8001");
    let rival = cluster.run(&cluster.create("rivals", "rival", &template), "127.0.1.2").await;
    until("it is passed over", async || {
        std::fs::read_to_string(cluster.up.path("kube.log")).unwrap().contains("another tenant's")
    })
    .await;
    let registration = json!({
        "replaces": 1, "worker": format!("pod-{}", rival.uid), "substrate": { "kubernetes": { "pod_uid": rival.uid } },
        "activation": "a", "endpoint": { "bridge_socket": "/a", "bridge_user": 0, "vmm_executable": "/a" },
    });
    let refusal =
        orchestrator.register(&squatting.id, &serde_json::from_value(registration).unwrap()).await.unwrap_err();
    assert!(refusal.to_string().contains("another tenant's namespace"), "{refusal}");
    assert_eq!(squatting.visitor.get("/").await.generation(), 1);
}
