//! A receiver whose feed can be cut while its other calls to control still go through.

use std::net::SocketAddr;
use std::sync::Arc;

use hatchway_api::peer::ReceiverRole;
use hatchway_node::listen::Listening;
use hatchway_testkit::Up;
use hatchway_testkit::process::Started;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub struct Switched {
    pub process: Started,
    pub listening: Listening,
    state: Arc<watch::Sender<State>>,
}

#[derive(Default, Clone, Copy)]
struct State {
    connections: usize,
    /// The one connection that is let through, while the feed is cut.
    only: Option<usize>,
}

impl Switched {
    pub async fn start(up: &Up, role: ReceiverRole, name: &str) -> Self {
        let control: SocketAddr = up.running.control.trim_start_matches("https://").parse().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut flags = up.receiver_flags(role, name).await;
        flags.insert("control", format!("https://{}", listener.local_addr().unwrap()));
        let state = Arc::new(watch::Sender::new(State::default()));
        let shared = state.clone();
        tokio::spawn(async move {
            while let Ok((mut receiver, _)) = listener.accept().await {
                shared.send_modify(|state| state.connections += 1);
                let (own, mut state) = (shared.borrow().connections, shared.subscribe());
                tokio::spawn(async move {
                    // The test may have killed control.
                    let Ok(mut control) = TcpStream::connect(control).await else { return };
                    tokio::select! {
                        biased;
                        _ = state.wait_for(|state| state.only.is_some_and(|only| only != own)) => {}
                        _ = tokio::io::copy_bidirectional(&mut receiver, &mut control) => {}
                    }
                });
            }
        });
        let (process, listening) = up.start_part(role.as_str(), &flags).await;
        Self { process, listening, state }
    }

    /// A receiver connects for its join, then for its feed, and then for all other calls, when it first makes one.
    pub fn cut_feed(&self) {
        self.state.send_modify(|state| {
            assert_eq!(state.connections, 3, "make it call control first");
            state.only = Some(3);
        });
    }

    pub fn cut_off(&self) {
        self.state.send_modify(|state| state.only = Some(0));
    }

    pub fn heal(&self) {
        self.state.send_modify(|state| state.only = None);
    }

    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        hatchway_testkit::web::metric(&format!("http://{}/metrics", self.listening.0["metrics"]), name, labels).await
    }
}
