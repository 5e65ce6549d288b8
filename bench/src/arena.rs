//! Hatchway and its peers, in front of the same apps. All of a contender's processes are pinned to one core, and the load
//! and the apps share another.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ed25519_dalek::SigningKey;
use futures_util::{StreamExt, TryStreamExt, stream};
use hatchway_api::now;
use hatchway_api::sandbox::{Action, NewSandbox};
use hatchway_api::token::NewToken;
use hatchway_policy::profile::OpenPort;
use hatchway_policy::{Capability, Execution, Profile, Protocol, Purpose, SandboxId};
use hatchway_testkit::process::{self, Started, cost};
use hatchway_testkit::web::Visitor;
use hatchway_testkit::{Programs, Up};

use crate::cores::Cores;
use crate::peers::{Peer, Setting};

/// Besides those that have a name of their own.
pub const MANY: usize = 200;

/// A sandbox, and the one port that its app listens on.
pub struct Site {
    pub id: SandboxId,
    pub port: u16,
    pub generation: u64,
    /// Its app is the witness, which echoes and streams. Otherwise it is nginx.
    pub is_witness: bool,
}

impl Site {
    pub fn host(&self) -> String {
        format!("{}-{}.hatchway.localhost", self.port, self.id)
    }
}

pub struct Contender {
    pub name: &'static str,
    pub address: SocketAddr,
    /// Empty for Hatchway.
    hops: Vec<Started>,
}

pub struct Arena {
    /// Hatchway, nginx, and then the rest.
    pub contenders: Vec<Contender>,
    pub cores: Cores,
    sites: Vec<Site>,
    signer: SigningKey,
    _apps: Vec<Started>,
    pub up: Up,
}

impl Arena {
    pub async fn start(programs: Programs, peers: &[Peer]) -> Result<Self> {
        let cores = Cores::find()?;
        cores.pin_to_proxies()?;
        let up = Up::start(programs, &["--network", "host"], &[]).await;
        let ids = ["web", "echo-0", "echo-1"]
            .map(String::from)
            .into_iter()
            .chain((0..MANY).map(|number| format!("s{number}")));
        let held: Vec<_> = ids.map(|id| Ok((id, TcpListener::bind("127.0.0.1:0")?))).collect::<Result<_>>()?;
        let site = |(id, listener): (String, TcpListener)| {
            let (generation, is_witness) = (if id == "web" { 2 } else { 1 }, id.starts_with("echo"));
            Ok(Site { id: id.parse()?, port: listener.local_addr()?.port(), generation, is_witness })
        };
        let sites: Vec<_> = held.into_iter().map(site).collect::<Result<_>>()?;
        let setting = Setting { up: &up, sites: &sites, key: up.operator.bundle().await?.keys.remove(0).x };

        cores.pin_to_load()?;
        let mut apps = vec![setting.start_app().await];
        for Site { id, port, .. } in sites.iter().filter(|site| site.is_witness) {
            let command = up.witness(id.as_str(), [*port, 0], &up.path(&format!("{id}.witness")));
            let mut witness = process::command(&command[0]);
            apps.push(
                Started::ready::<serde::de::IgnoredAny>(witness.args(&command[1..]), &up.path("witness.log")).await.0,
            );
        }
        cores.pin_to_proxies()?;
        let mut contenders = vec![Contender { name: "Hatchway", address: up.running.https, hops: Vec::new() }];
        for peer in peers {
            let (address, hops) = setting.start_peer(*peer).await;
            contenders.push(Contender { name: peer.name(), address, hops });
        }
        cores.pin_to_load()?;

        let storage = hatchway_control::Storage { dir: up.path("up/control"), database: None, secret_file: None };
        let signer = hatchway_control::signing_key(&storage).await?;
        let arena = Self { contenders, cores, sites, signer, _apps: apps, up };
        for site in &arena.sites[..3] {
            arena.create(site).await?;
        }
        arena.prove_checks().await?;
        Ok(arena)
    }

    pub fn site(&self, id: &str) -> &Site {
        self.sites.iter().find(|site| site.id.as_str() == id).unwrap()
    }

    pub fn many(&self) -> &[Site] {
        &self.sites[3..]
    }

    pub async fn create(&self, site: &Site) -> Result<()> {
        let ports = Profile(Some(vec![OpenPort { port: site.port, protocols: None }]));
        self.up
            .operator
            .create_sandbox(&NewSandbox { id: Some(site.id.clone()), ports, ..NewSandbox::default() })
            .await?;
        Ok(())
    }

    pub fn visitor(&self, site: &Site, credential: &str) -> Visitor {
        Visitor::new(&self.up.running, &site.id, site.port, credential)
    }

    pub async fn tokens(&self, site: &Site, count: usize) -> Result<Vec<String>> {
        let create =
            async |_| Ok(self.up.operator.create_token(&site.id, &NewToken::default()).await?.token.expose().into());
        stream::iter(0..count).map(create).buffer_unordered(16).try_collect().await
    }

    pub async fn execution(&self, site: &Site) -> Result<Execution> {
        self.up.operator.sandbox(&site.id).await?.execution.context("it is not running")
    }

    /// One that every contender can check. It is good for two minutes less `shorter`, which makes it a different one.
    pub fn capability(&self, site: &Site, execution: &Execution, protocol: Protocol, shorter: u64) -> String {
        let claims = Capability::new(execution.clone(), Purpose::ServicePort { port: site.port, protocol }, now());
        Capability { exp: claims.exp - shorter, ..claims }.sign(&self.signer)
    }

    /// With a new capability, and on the way to `contender`.
    pub async fn pinned(&self, id: &str, protocol: Protocol, contender: &Contender) -> Result<Visitor> {
        let site = self.site(id);
        Ok(self
            .visitor(site, &self.capability(site, &self.execution(site).await?, protocol, 0))
            .through(contender.address))
    }

    async fn prove_checks(&self) -> Result<()> {
        let stale = self.pinned("web", Protocol::Http, &self.contenders[0]).await?;
        self.up.operator.act(&self.site("web").id, Action::Move, None).await?;
        for contender in self.contenders.iter().filter(|contender| contender.name != Peer::Haproxy.name()) {
            let good = self.pinned("web", Protocol::Http, contender).await?;
            let [(message, _), (_, signature)] = [&good, &stale].map(|it| it.credential.rsplit_once('.').unwrap());
            let cases = [(&*good.credential, 200), (&format!("{message}.{signature}"), 401), (&stale.credential, 409)];
            for (credential, status) in cases {
                let reply = good.holding(credential).get("/1024").await;
                ensure!(reply.status == status, "{} answered {reply:?} and not {status}", contender.name);
            }
        }
        Ok(())
    }

    /// Every process that is charged to it, with its role.
    pub fn hops(&self, contender: &Contender) -> Vec<(String, i32)> {
        match &contender.hops[..] {
            [ingress, gateway] => vec![("ingress".into(), ingress.pid()), ("gateway".into(), gateway.pid())],
            _ => self.up.processes().into_iter().map(|process| (process.role, process.pid)).collect(),
        }
    }

    /// The µs of CPU time that `contender` takes for each of the things that `work` says it did, by role.
    pub async fn cpu(&self, contender: &Contender, work: impl Future<Output = Result<u64>>) -> Result<Sample> {
        let hops = self.hops(contender);
        let before: Vec<Duration> = hops.iter().map(|(_, pid)| cost(*pid).cpu).collect();
        let count = tokio::time::timeout(Duration::from_secs(180), work).await?.context(contender.name)?;
        let mut sample = Sample::default();
        for ((role, pid), before) in hops.into_iter().zip(before) {
            *sample.0.entry(role).or_default() += (cost(pid).cpu - before).as_secs_f64() * 1e6 / count as f64;
        }
        Ok(sample)
    }
}

/// One round's figure, in its parts.
#[derive(Debug, Default, Clone)]
pub struct Sample(pub std::collections::BTreeMap<String, f64>);

impl Sample {
    pub fn whole(&self) -> f64 {
        self.0.values().sum()
    }
}

impl From<f64> for Sample {
    fn from(whole: f64) -> Self {
        Self([(String::new(), whole)].into())
    }
}
