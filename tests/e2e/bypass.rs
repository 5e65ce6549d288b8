//! What a test needs to get past the proxy: a receiver's certificate, and control's signing key.

use std::sync::Arc;

use ed25519_dalek::SigningKey;
use hatchway_api::peer::{Peer, ReceiverRole};
use hatchway_control::Storage;
use hatchway_node::identity::Identity;
use hatchway_node::{Node, files};
use hatchway_policy::{Purpose, SandboxId};
use hatchway_testkit::{Up, soon};
use hatchway_tunnel::open::{Caller, GuestAnswer, Open, ProxyCall, Resume, TunnelId, Verdict};
use hatchway_tunnel::{Broken, Stream, connection};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub const OPENED: Verdict = Verdict::Admitted(GuestAnswer::Opened { backlog: 0 });

pub async fn signing_key(up: &Up) -> SigningKey {
    hatchway_control::signing_key(&Storage {
        dir: up.path("up/control"),
        database: up.database.as_deref().map(Into::into),
        secret_file: None,
    })
    .await
    .unwrap()
}

/// Joins as any receiver does, and never follows the feed.
pub async fn join(up: &Up, role: ReceiverRole, name: &str) -> Arc<Node> {
    hatchway_testkit::manual::join(&up.operator, &up.running.control, up.path(name), role, None).await
}

/// One of `up`'s workers, to be spoken to directly.
pub struct Worker {
    address: String,
    peer: Peer,
}

impl Worker {
    pub async fn find(up: &Up, name: &str) -> Self {
        let receivers = up.operator.receivers().await.unwrap();
        let address = receivers.into_iter().find(|it| it.name.as_str() == name).unwrap().report.address.unwrap();
        let identity: Identity = files::load(&up.path(&format!("up/{name}/identity.json"))).unwrap().unwrap();
        Self { address, peer: identity.certified.peer }
    }

    pub async fn connect(&self, tls: rustls::ClientConfig) -> Result<Direct, Broken> {
        let socket = TcpStream::connect(&self.address).await?;
        let stream =
            TlsConnector::from(Arc::new(tls)).connect(self.peer.dns_name().try_into().unwrap(), socket).await?;
        let (caller, frames) = connection::connect(stream, connection::Pings::Often);
        tokio::spawn(frames);
        Ok(Direct(caller))
    }

    pub async fn as_proxy(&self, proxy: &Node) -> Direct {
        self.connect(proxy.client_config()).await.unwrap()
    }
}

pub struct Direct(pub Caller);

impl Direct {
    pub async fn tunnel(
        &self,
        sandbox: &SandboxId,
        capability: &str,
        purpose: Purpose,
        resume: Option<Resume>,
    ) -> Result<(Verdict, Stream), Broken> {
        let open = Open { purpose, id: TunnelId::fresh(), resume };
        let call = ProxyCall::Open { sandbox: sandbox.clone(), capability: capability.into(), open };
        let (verdict, wire) = soon("a verdict", self.0.open(&call)).await?;
        Ok((verdict, Stream::new(open.id, wire)))
    }

    pub async fn open(&self, sandbox: &SandboxId, capability: &str, purpose: Purpose) -> Verdict {
        self.tunnel(sandbox, capability, purpose, None).await.unwrap().0
    }
}
