//! `hatchway url` and `hatchway forward`.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::Result;
use hatchway_api::token::NewToken;
use hatchway_client::websocket::carry;
use hatchway_client::{Client, Sandbox};
use hatchway_node::listen;
use hatchway_node::settings::duration;
use hatchway_policy::profile::parse_service_port;
use hatchway_policy::{Protocol, Purpose, SandboxId};
use hatchway_tunnel::socket::Socket;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;

use super::session;
use crate::connect;
use crate::print::{self, Output};

#[derive(clap::Args)]
pub struct Url {
    id: SandboxId,
    #[arg(value_parser = parse_service_port)]
    port: u16,
    /// How long it lives [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    ttl: Option<Duration>,
}

impl Url {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let Self { id, port, ttl } = self;
        ensure_open(client, &id, port, &[Protocol::Http, Protocol::H2c]).await?;
        let (scheme, domain) = connect::browsers_way(client).await?;
        let issued = client.create_token(&id, &NewToken::for_link(port, ttl)).await?;
        let url = issued.link(scheme, &domain, port);
        let about = format!("{} expires {}", issued.about.id, print::relative(issued.about.expires));
        output.issued(&json!({ "url": url, "id": issued.about.id, "expires": issued.about.expires }), &url, about)
    }
}

async fn ensure_open(client: &Client, id: &SandboxId, port: u16, protocols: &[Protocol]) -> Result<()> {
    let (sandbox, policy) = tokio::try_join!(client.sandbox(id), client.policy())?;
    let verdicts =
        protocols.iter().map(|&protocol| sandbox.ports.allows(&policy, Purpose::ServicePort { port, protocol }));
    verdicts
        .reduce(Result::or)
        .unwrap_or(Ok(()))
        .map_err(|reason| anyhow::anyhow!("{}; see `hatchway sandbox show {id}`", reason.explanation()))
}

#[derive(clap::Args)]
pub struct Forward {
    id: SandboxId,
    #[arg(value_parser = parse_service_port)]
    port: u16,
    /// Where to take connections. Whoever can reach it reaches the port [default: PORT on 127.0.0.1]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// Carry standard input and output, as ssh's ProxyCommand
    #[arg(long, conflicts_with = "listen")]
    stdio: bool,
}

impl Forward {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let (Self { id, port, listen, stdio }, stop) = (self, listen::told_to_stop()?);
        ensure_open(client, &id, port, &[Protocol::Tcp]).await?;
        let listener =
            (!stdio).then(|| listen::bind(listen.unwrap_or(([127, 0, 0, 1], port).into()), "--listen")).transpose()?;
        let scope = NewToken { ports: Some(vec![port]), protocols: Some(vec![Protocol::Tcp]), ..NewToken::default() };
        let serving = async |sandbox: Arc<Sandbox>| {
            let Some(listener) = listener else {
                return join(&sandbox, port, tokio::io::join(tokio::io::stdin(), Stdout(tokio::io::stdout()))).await;
            };
            let (address, listener) = (listener.local_addr()?, TcpListener::from_std(listener)?);
            output.show(&json!({ "listen": address }), |_| format!("Forwarding {address} to port {port} of {id}"))?;
            loop {
                let ((tcp, _), sandbox) = (listen::accept(&listener).await, sandbox.clone());
                tokio::spawn(async move {
                    let joined = async { join(&sandbox, port, Socket::tcp(tcp)?).await };
                    joined.await.map_err(|error| eprintln!("hatchway: {}", print::plain(&error.to_string())))
                });
            }
        };
        session::with(client, id.clone(), scope, async |sandbox| {
            tokio::select! { ended = serving(Arc::new(sandbox)) => ended, () = stop => Ok(()) }
        })
        .await
    }
}

async fn join(sandbox: &Sandbox, port: u16, io: impl AsyncRead + AsyncWrite) -> Result<()> {
    let mut socket = sandbox.tcp(port).await?;
    carry(&mut socket, io).await?;
    // The proxy closes once it has passed everything on, and the token must last until then.
    while let Some(Ok(_)) = futures_util::StreamExt::next(&mut socket).await {}
    Ok(())
}

/// Standard output, which its reader sees the end of when it is shut down.
struct Stdout(tokio::io::Stdout);

impl AsyncWrite for Stdout {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        Poll::Ready(Ok(rustix::stdio::dup2_stdout(std::fs::File::create("/dev/null")?)?))
    }
}
