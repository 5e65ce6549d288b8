//! Takes connections from proxies, and from nothing else.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hatchway_api::peer::ReceiverRole;
use hatchway_node::crowd::{Crowd, Place};
use hatchway_node::{identity, limited, listen};
use hatchway_tunnel::connection::{self, Pings};
use hatchway_tunnel::open::{Incoming, ProxyCall};
use hatchway_tunnel::read_ahead::ReadAhead;
use hatchway_tunnel::socket::Socket;
use hatchway_tunnel::{Broken, TLS_BUFFER};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::manager::Manager;
use crate::session::Session;
use crate::tunnel;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const MOST_HANDSHAKES: usize = 1024;

pub fn serve(manager: Arc<Manager>, listener: std::net::TcpListener) -> Result<impl Future<Output = ()>> {
    let listener = TcpListener::from_std(listener)?;
    let acceptor = TlsAcceptor::from(Arc::new(manager.node.server_config()?));
    let crowd = Crowd::new(usize::MAX, usize::MAX, MOST_HANDSHAKES);
    Ok(async move {
        loop {
            let (socket, from) = listen::accept(&listener).await;
            let (manager, acceptor) = (manager.clone(), acceptor.clone());
            crowd.spawn(|place| async move {
                if let Err(error) = connection(manager, acceptor, socket, place).await {
                    limited!(warn, %from, %error, "refused a connection");
                }
            });
            tokio::task::yield_now().await;
        }
    })
}

async fn connection(manager: Arc<Manager>, acceptor: TlsAcceptor, socket: TcpStream, place: Place) -> Result<()> {
    let mut stream = timeout(HANDSHAKE_LIMIT, acceptor.accept(ReadAhead::new(Socket::trunk(socket)?))).await??;
    stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER));
    let Some(peer) = identity::peer_of(stream.get_ref().1).filter(|peer| peer.role == ReceiverRole::Proxy) else {
        anyhow::bail!("its certificate is not a proxy's");
    };
    place.keep();
    anyhow::ensure!(place.make_known().is_ok(), "no descriptor is left for it");
    let mut trust = manager.node.trust_changes();
    let revoked = async { while !manager.node.trust().rules.revokes(&peer) && trust.changed().await.is_ok() {} };
    let session = Arc::new(Session::new());
    let _ends = session.ended.clone().drop_guard();
    tokio::select! {
        biased;
        () = revoked => anyhow::bail!("the proxy {} was revoked", peer.name),
        () = session.ended.cancelled() => anyhow::bail!("the proxy {} takes no notices", peer.name),
        ended = connection::serve(stream, Pings::Often, |call| answer(&manager, &session, call)) => match ended {
            Err(broken @ (Broken::Version | Broken::Garbled)) => Err(broken.into()),
            _ => Ok(()),
        }
    }
}

fn answer(manager: &Arc<Manager>, session: &Arc<Session>, mut call: Incoming) {
    let session = session.clone();
    match call.read() {
        Some(ProxyCall::Open { sandbox, capability, open }) => {
            tokio::spawn(tunnel::serve(manager.clone(), session, call, tunnel::Asked { sandbox, capability, open }));
        }
        Some(ProxyCall::Notices) => drop(tokio::spawn(async move { session.deliver(call).await })),
        Some(ProxyCall::Parked { sandbox, generation }) => {
            session.confirm_drain(sandbox, generation);
            call.answer(&());
        }
        None => limited!(warn, "refused a call from another version of the tunnel protocol"),
    }
}
