//! Two controls on PostgreSQL, two proxies behind HAProxy, and three workers, each in a network namespace of its own.

use std::collections::HashMap;

use hatchway_api::operator::{NewApiKey, Role};
use hatchway_api::peer::ReceiverRole;
use hatchway_client::Client;
use hatchway_testkit::postgres::{self, Postgres};
use hatchway_testkit::process::{self, Signal, Started};
use hatchway_testkit::{Up, until};
use serde_json::Value;

use crate::{sh, up_alone};

pub const CONTROLS: [&str; 2] = ["control-1", "control-2"];
pub const PROXIES: [&str; 2] = ["edge-1", "edge-2"];
pub const WORKERS: [&str; 3] = ["host-1", "host-2", "host-3"];

const HAPROXY: &str = "defaults
    timeout connect 1s
    timeout client 10m
    timeout server 10m
listen edge
    bind 10.7.0.9:443
    option httpchk GET /readyz
    default-server check port 9090 inter 200ms fall 1 rise 1 send-proxy-v2 source 10.7.0.8
    server edge-1 10.7.0.11:443
    server edge-2 10.7.0.12:443
";

pub struct Fleet {
    parts: HashMap<String, Started>,
    commands: HashMap<String, Vec<String>>,
    /// Each holds a worker's namespace.
    holders: HashMap<String, Started>,
    /// Stopped. It lends its directory, and its clients are the fleet's.
    pub up: Up,
    pub postgres: Postgres,
    pub operator_key: hatchway_api::Secret,
    pub orchestrator_key: hatchway_api::Secret,
}

impl Fleet {
    /// Its store comes from `up`'s own, by a backup.
    pub async fn start() -> Self {
        let mut up = up_alone().await;
        let (postgres, dir) = (Postgres::start(), up.path("").display().to_string());
        let database = postgres::database(postgres.dir());
        up.say(&["backup", &format!("{dir}/backup")]).await;
        up.process.interrupt();
        let store = format!("--database={database} --secret-file={dir}/up/control/secret");
        let restore = format!("restore {dir}/backup {store} --state-dir={dir}/restored");
        let operator_key = up.say(&restore.split(' ').collect::<Vec<_>>()).await.as_str().into();
        sh("for host in 1 2 8 9 11 12; do ip address add 10.7.0.$host/32 dev lo; done");
        up.running.control = "https://10.7.0.1:7400,https://10.7.0.2:7400".into();
        (up.running.https, up.operator) = ("10.7.0.9:443".parse().unwrap(), up.client(&operator_key));

        let (parts, commands, holders) = Default::default();
        let mut fleet = Self {
            parts,
            commands,
            holders,
            up,
            postgres,
            orchestrator_key: hatchway_api::Secret::clone(&operator_key),
            operator_key,
        };
        for (name, host) in CONTROLS.into_iter().zip(1..) {
            fleet
                .add(
                    name,
                    "",
                    format!(
                        "control {store} --state-dir={dir}/{name} --listen=10.7.0.{host}:7400 --host-name=10.7.0.{host}"
                    ),
                )
                .await;
        }
        fleet.orchestrator_key =
            fleet.up.operator.create_api_key(&NewApiKey { role: Role::Orchestrator, tenant: None }).await.unwrap().key;
        fleet.up.orchestrator = fleet.up.client(&fleet.orchestrator_key);
        for (name, host) in PROXIES.into_iter().zip(11..) {
            let own = format!(
                "--https=10.7.0.{host}:443 --metrics=10.7.0.{host}:9090 --load-balancer=10.7.0.8 --proxy-protocol --shutdown-delay=2s"
            );
            fleet.add(name, "", format!("proxy {} {own}", fleet.joining(ReceiverRole::Proxy, name).await)).await;
        }
        for (name, net) in WORKERS.into_iter().zip(1..) {
            let mut holder = process::command("unshare");
            let (holder, _) = Started::ready::<Value>(
                holder.args(["--net", "sh", "-c", "echo {}; exec sleep 999"]),
                &fleet.up.path("holder.log"),
            )
            .await;
            let inside = format!("nsenter --net --target={}", holder.pid());
            sh(&format!(
                "ip link add {name} type veth peer name eth0 netns {}; ip address add 10.8.{net}.1/24 dev {name}; ip link set {name} up
                 {inside} sh -ec 'ip link set lo up; ip address add 10.8.{net}.2/24 dev eth0; ip link set eth0 up
                     ip route add default via 10.8.{net}.1'",
                holder.pid()
            ));
            fleet.holders.insert(name.into(), holder);
            fleet
                .add(
                    name,
                    &inside,
                    format!("netgtw {} --listen=10.8.{net}.2:7401", fleet.joining(ReceiverRole::Netgtw, name).await),
                )
                .await;
        }
        std::fs::write(fleet.up.path("haproxy.cfg"), HAPROXY).unwrap();
        let haproxy = Started::spawn(
            process::command("haproxy").arg("-f").arg(fleet.up.path("haproxy.cfg")),
            &fleet.up.path("haproxy.log"),
        );
        fleet.parts.insert("haproxy".into(), haproxy);
        until("HAProxy listens", async || std::net::TcpStream::connect(fleet.up.running.https).is_ok()).await;
        fleet
    }

    async fn joining(&self, role: ReceiverRole, name: &str) -> String {
        let flags = self
            .up
            .receiver_flags(role, name)
            .await
            .into_iter()
            .filter(|(flag, _)| !["https", "listen"].contains(flag));
        flags.map(|(flag, value)| format!("--{flag}={value} ")).collect()
    }

    async fn add(&mut self, name: &str, through: &str, words: String) {
        let line = format!("{through} {} {words}", self.up.programs.hatchway.display());
        self.commands.insert(name.into(), line.split_whitespace().map(String::from).collect());
        self.launch(name, &[]).await;
    }

    pub fn command(&self, name: &str) -> std::process::Command {
        let mut command = process::command(&self.commands[name][0]);
        command.args(&self.commands[name][1..]);
        command
    }

    /// Returns the process that it takes the place of.
    pub async fn launch(&mut self, name: &str, flags: &[&str]) -> Option<Started> {
        let (part, _) =
            Started::ready::<Value>(self.command(name).args(flags), &self.up.path(&format!("{name}.log"))).await;
        self.parts.insert(name.into(), part)
    }

    /// From its next start.
    pub fn prefer_second_control(&mut self, name: &str) {
        let flag = self.commands.get_mut(name).unwrap().iter_mut().find(|word| word.starts_with("--control=")).unwrap();
        *flag = "--control=https://10.7.0.2:7400,https://10.7.0.1:7400".into();
    }

    pub fn signal(&self, name: &str, signal: Signal) {
        process::signal(self.parts[name].pid(), signal);
    }

    pub async fn end(&self, name: &str, signal: Signal) {
        self.signal(name, signal);
        until("it has exited", async || !process::is_alive(self.parts[name].pid())).await;
    }

    /// With `add`, nothing of the worker's reaches either control. Proxies still reach it.
    pub fn cut(&self, worker: &str, verb: &str) {
        sh(&format!("nsenter --net --target={} ip route {verb} blackhole 10.7.0.0/30", self.holders[worker].pid()));
    }

    /// A client of each replica alone.
    pub fn replicas(&self, key: &hatchway_api::Secret) -> [Client; 2] {
        let ca = std::fs::read_to_string(&self.up.running.ca).unwrap();
        [1, 2].map(|host| Client::new(&format!("https://10.7.0.{host}:7400"), Some(&ca), key).unwrap())
    }
}
