//! A well-behaved client of a sandbox of its own, and a cap on each part's memory, for the time that others misbehave.

use std::time::Duration;

use hatchway_api::token::NewToken;
use hatchway_testkit::load::Load;
use hatchway_testkit::manual::{Launch, Manual};
use hatchway_testkit::process::{self, Signal, cost};
use hatchway_testkit::web::{BOTH, Visitor};
use hatchway_testkit::{App, Up};
use tokio_util::task::AbortOnDropHandle;

/// For each process, in a debug build.
const CAP: u64 = 96 << 20;

pub struct Neighbour {
    load: Load,
    visitor: Visitor,
    manual: Manual,
    capped: Vec<i32>,
    _cap: AbortOnDropHandle<()>,
    _launch: Launch,
}

impl Neighbour {
    /// On `worker-1`, through `up`'s proxy.
    pub async fn start(up: &Up) -> Self {
        Self::through(up, up.running.https, up.part("proxy").pid).await
    }

    pub async fn through(up: &Up, proxy: std::net::SocketAddr, pid: i32) -> Self {
        let manual = Manual::create(up, "neighbour").await;
        let (launch, load, visitor) =
            (manual.launch(up, "worker-1").await, Load::default(), manual.app.visitor.through(proxy));
        BOTH.into_iter().for_each(|version| load.visits(&visitor, version, "neighbour"));
        load.websocket(&visitor, 4096, Duration::from_millis(20)).await;
        let capped = vec![pid, up.part("worker-1").pid, up.part("control").pid];
        let watched = capped.clone();
        let cap = tokio::spawn(async move {
            loop {
                watched
                    .iter()
                    .filter(|pid| cost(**pid).resident > 4 * CAP)
                    .for_each(|pid| process::signal(*pid, Signal::SIGKILL));
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        });
        Self { load, visitor, manual, capped, _cap: AbortOnDropHandle::new(cap), _launch: launch }
    }

    /// It is being served, and so is a token that is new, on a connection that is new.
    pub async fn is_well(&self, up: &Up) {
        self.load.progress().await;
        let App { id, .. } = &self.manual.app;
        let token = up.operator.create_token(id, &NewToken::default()).await.unwrap().token;
        assert_eq!(self.visitor.holding(token.expose()).get("/").await.text(), "neighbour");
    }

    pub async fn finish(self, up: &Up) {
        self.is_well(up).await;
        assert_eq!(self.load.finish().await, [""; 0]);
        let peaks: Vec<_> = self.capped.iter().map(|pid| cost(*pid).peak_resident).collect();
        eprintln!(
            "peak MiB of the proxy, netgtw and control: {:?}",
            peaks.iter().map(|peak| peak >> 20).collect::<Vec<_>>()
        );
        assert!(peaks.iter().all(|peak| *peak < CAP));
    }
}

pub async fn limit_reached(up: &Up, part: &str, limit: &str) -> bool {
    up.metric(part, "hatchway_limits_reached_total", &[&format!("\"{limit}\"")]).await > 0.0
}
