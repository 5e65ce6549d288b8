//! A token holder's way to one sandbox, through a proxy.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, TryStreamExt};
use hatchway_api::guest::Operation;
use hatchway_api::guest::rpc::{self, Opened};
use hatchway_api::{Secret, headers};
use hatchway_policy::SandboxId;
use hatchway_policy::purpose::CONTROL_PORT;
use http::header::{CONTENT_TYPE, SEC_WEBSOCKET_PROTOCOL};
use http::{HeaderValue, Request, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::{WebSocketStream, client_async_with_config, tungstenite};

use crate::transport::{Error, root_cause};
use crate::websocket;

const CONNECT_LIMIT: Duration = Duration::from_secs(10);

pub type Socket = WebSocketStream<Tls>;
type Tls = TlsStream<BufReader<TcpStream>>;
pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;

/// Where the proxies are.
#[derive(Clone)]
pub struct Proxies {
    /// With a port, unless that is 443.
    pub domain: String,
    /// What to connect to, in place of what DNS says.
    pub address: Option<std::net::SocketAddr>,
    pub tls: ClientConfig,
}

impl Proxies {
    pub fn host(&self, id: &SandboxId, port: u16) -> String {
        format!("{port}-{id}.{}", self.domain)
    }
}

pub struct Sandbox {
    proxies: Proxies,
    id: SandboxId,
    token: HeaderValue,
    /// All calls share it.
    connection: Mutex<Option<http2::SendRequest<Body>>>,
}

impl Sandbox {
    pub fn new(proxies: Proxies, id: SandboxId, token: &Secret) -> Result<Self, Error> {
        let mut token =
            HeaderValue::from_str(token.expose()).map_err(|_| Error::Setting("that is not a token".into()))?;
        token.set_sensitive(true);
        Ok(Self { proxies, id, token, connection: Mutex::default() })
    }

    /// A terminal or a watch.
    pub async fn socket(&self, operation: Operation) -> Result<Socket, Error> {
        self.upgrade(CONTROL_PORT, operation.route().1, hatchway_api::guest::socket::PROTOCOL).await
    }

    /// For [`websocket::carry`].
    pub async fn tcp(&self, port: u16) -> Result<Socket, Error> {
        self.upgrade(port, "/", headers::TCP_PROTOCOL).await
    }

    async fn upgrade(&self, port: u16, path: &str, protocol: &'static str) -> Result<Socket, Error> {
        let url = format!("wss://{}{path}", self.proxies.host(&self.id, port));
        let mut request = url.into_client_request().map_err(|error| self.lost(&error))?;
        request.headers_mut().insert(headers::TOKEN, self.token.clone());
        request.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(protocol));
        match client_async_with_config(request, self.connect(port, "http/1.1").await?, Some(websocket::config())).await
        {
            Ok((socket, _)) => Ok(socket),
            Err(tungstenite::Error::Http(response)) => {
                Err(refusal(response.status(), response.body().as_deref().unwrap_or_default()))
            }
            Err(error) => Err(self.lost(&error)),
        }
    }

    pub async fn call<T: DeserializeOwned>(&self, operation: Operation, message: &impl Serialize) -> Result<T, Error> {
        let json = serde_json::to_vec(message).map_err(|error| Error::Setting(error.to_string()))?;
        let body = self.send(operation, "", rpc::UNARY, whole(json.into()), "").await?;
        Ok(rpc::parse(&body.collect().await.map_err(|error| self.lost(&error))?.to_bytes())?)
    }

    /// The body of an answer that is no refusal. `user` is empty for the default one.
    pub(crate) async fn send(
        &self,
        operation: Operation,
        query: &str,
        kind: &str,
        body: Body,
        user: &str,
    ) -> Result<Incoming, Error> {
        use base64::Engine;
        let ((method, path), host) = (operation.route(), self.proxies.host(&self.id, CONTROL_PORT));
        let request =
            Request::builder().method(method).uri(format!("https://{host}{path}?{query}").trim_end_matches('?'));
        let user = format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(format!("{user}:")));
        let request = request
            .header(headers::TOKEN, &self.token)
            .header(CONTENT_TYPE, kind)
            .header(http::header::AUTHORIZATION, user);
        let request = request.body(body).map_err(|error| Error::Setting(error.to_string()))?;
        let (head, body) =
            self.sender().await?.send_request(request).await.map_err(|error| self.lost(&error))?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        Err(refusal(head.status, &Limited::new(body, 1 << 20).collect().await.unwrap_or_default().to_bytes()))
    }

    async fn sender(&self) -> Result<http2::SendRequest<Body>, Error> {
        let mut kept = self.connection.lock().await;
        if let Some(sender) = kept.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new()).keep_alive_interval(Duration::from_secs(30)).max_frame_size(256 * 1024);
        let io = TokioIo::new(self.connect(CONTROL_PORT, "h2").await?);
        let (sender, frames) = http.handshake(io).await.map_err(|error| self.lost(&error))?;
        tokio::spawn(frames);
        Ok(kept.insert(sender).clone())
    }

    async fn connect(&self, port: u16, protocol: &str) -> Result<Tls, Error> {
        let host = self.proxies.host(&self.id, port);
        let (name, port) = host.split_once(':').unwrap_or((&host, "443"));
        let mut tls = self.proxies.tls.clone();
        tls.alpn_protocols = vec![protocol.into()];
        let connecting = async {
            // RFC 6761 makes every name below `localhost` loopback, and not every resolver knows.
            let by_name = || format!("{}:{port}", if name.ends_with(".localhost") { "localhost" } else { name });
            let tcp = TcpStream::connect(self.proxies.address.map_or_else(by_name, |it| it.to_string())).await?;
            tcp.set_nodelay(true)?;
            // rustls asks for only a few kilobytes at a time.
            let tcp = BufReader::with_capacity(128 * 1024, tcp);
            TlsConnector::from(Arc::new(tls)).connect(name.to_owned().try_into().map_err(io::Error::other)?, tcp).await
        };
        timeout(CONNECT_LIMIT, connecting).await.map_err(io::Error::from).flatten().map_err(|error| self.lost(&error))
    }

    pub(crate) fn lost(&self, error: &dyn std::error::Error) -> Error {
        Error::Unreachable { url: format!("{} at {}", self.id, self.proxies.domain), cause: root_cause(error) }
    }
}

/// The proxy's own, or the guest's.
fn refusal(status: StatusCode, body: &[u8]) -> Error {
    let json: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    let message = json["message"].as_str().or(json["detail"].as_str()).map_or_else(|| status.to_string(), String::from);
    Error::Sandbox { status: status.as_u16(), message }
}

pub(crate) fn whole(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

pub(crate) fn streamed(pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()
}

/// The answer to a streaming call.
pub(crate) struct Messages {
    pub body: Incoming,
    pub arrived: BytesMut,
}

impl Messages {
    /// Safe to cancel.
    pub async fn next<T: DeserializeOwned>(&mut self, sandbox: &Sandbox) -> Result<Option<T>, Error> {
        loop {
            match rpc::open(&mut self.arrived)? {
                Opened::Message(message) => return Ok(Some(message)),
                Opened::End => return Ok(None),
                Opened::Incomplete => match self.body.frame().await {
                    Some(Ok(frame)) => self.arrived.extend(frame.into_data().ok()),
                    _ => {
                        return Err(
                            sandbox.lost(&io::Error::other("the stream was cut, as when a sandbox is restarted"))
                        );
                    }
                },
            }
        }
    }
}
