//! A WebSocket that the proxy ends itself.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hatchway_api::headers;
use hatchway_client::websocket::config;
use http::header::*;
use http::request::Parts;
use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role};

use crate::Core;
use crate::client_io::{ClientIo, linger};
use crate::errand::Answered;
use crate::grants::Entry;
use crate::refusal::Refusal;
use crate::target::{is_websocket, lists};

/// How long a client is given to take what was sent before its stream ended.
const LAST_BYTES_LIMIT: Duration = Duration::from_secs(60);
/// A revoked stream ends within a second, whether or not its client reads.
const REVOKED_LIMIT: Duration = Duration::from_millis(500);

pub type ClientSocket = WebSocketStream<ClientIo>;

pub struct Switch {
    upgrade: OnUpgrade,
    response: Response<Bytes>,
}

impl Switch {
    /// `protocol` is chosen if the client offers it.
    pub fn of(head: &Parts, upgrade: Option<OnUpgrade>, protocol: &'static str) -> Result<Self, Refusal> {
        let not_one = Refusal::bad_request("this is a WebSocket, on HTTP/1.1");
        let (upgrade, key) =
            upgrade.zip(head.headers.get(SEC_WEBSOCKET_KEY)).filter(|_| is_websocket(head)).ok_or(not_one)?;
        let mut response = Response::builder().status(StatusCode::SWITCHING_PROTOCOLS).header(CONNECTION, "Upgrade");
        if lists(&head.headers, &SEC_WEBSOCKET_PROTOCOL, protocol) {
            response = response.header(SEC_WEBSOCKET_PROTOCOL, protocol);
        }
        let response =
            response.header(UPGRADE, "websocket").header(SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()));
        Ok(Self { upgrade, response: response.body(Bytes::new()).map_err(|_| not_one)? })
    }

    /// `serve` runs once the 101 has gone, for as long as the caller's grant stands, and says how to close.
    pub fn answer(
        mut self,
        core: &Arc<Core>,
        user: &Arc<Entry>,
        generation: u64,
        serve: impl for<'a> FnOnce(&'a mut ClientSocket) -> futures_util::future::BoxFuture<'a, CloseCode> + Send + 'static,
    ) -> Answered {
        let (core, user) = (core.clone(), user.clone());
        tokio::spawn(async move {
            let parts = self.upgrade.await.ok()?.downcast::<TokioIo<ClientIo>>().ok()?;
            let (io, early) = (parts.io.into_inner().upgraded(), parts.read_buf.to_vec());
            let mut socket = WebSocketStream::from_partially_read(io, early, Role::Server, Some(config())).await;
            let (code, limit) = tokio::select! {
                biased;
                () = user.lapsed(&core.proxy) => (CloseCode::Policy, REVOKED_LIMIT),
                code = serve(&mut socket) => (code, LAST_BYTES_LIMIT),
            };
            drop(user);
            let closing = async {
                // If the client closed first, this only sends the answer.
                _ = socket.close(Some(CloseFrame { code, reason: "".into() })).await;
                _ = futures_util::SinkExt::flush(&mut socket).await;
                socket.get_mut().shutdown().await
            };
            timeout(limit, closing).await.ok()?.ok()?;
            linger(socket.into_inner()).await;
            Some(())
        });
        self.response.headers_mut().insert(headers::GENERATION, generation.into());
        self.response.into()
    }
}
