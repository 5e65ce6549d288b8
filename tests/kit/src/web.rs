//! Clients of the proxy: HTTP/1.1, HTTP/2, WebSocket, and bare bytes.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use hatchway_client::transport::trusting;
use hatchway_local::Running;
use hatchway_policy::SandboxId;
use http::{HeaderMap, Request, Response, StatusCode, Version, request};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

use crate::soon;

pub type Tls = tokio_rustls::client::TlsStream<TcpStream>;
pub type WebSocket = WebSocketStream<Tls>;
pub type Body = UnsyncBoxBody<Bytes, std::io::Error>;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

pub const BOTH: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// Of unknown length.
pub fn streamed(pieces: impl futures_util::Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(pieces.map(|piece| Ok(Frame::data(piece)))).boxed_unsync()
}

/// Someone with a credential, on their way to one port of one sandbox.
#[derive(Clone)]
pub struct Visitor {
    pub proxy: SocketAddr,
    pub host: String,
    pub credential: String,
    /// The address that it comes from, or the unspecified one.
    pub source: IpAddr,
    pub tls: Arc<ClientConfig>,
}

impl Visitor {
    pub fn new(running: &Running, id: &SandboxId, port: u16, credential: &str) -> Self {
        let tls = Arc::new(trusting(Some(&std::fs::read_to_string(&running.ca).unwrap())).unwrap());
        Self {
            proxy: running.https,
            host: format!("{port}-{id}.{}", running.domain),
            credential: credential.into(),
            source: [0; 4].into(),
            tls,
        }
    }

    pub fn holding(&self, credential: &str) -> Self {
        Self { credential: credential.into(), ..self.clone() }
    }

    pub fn through(&self, proxy: SocketAddr) -> Self {
        Self { proxy, ..self.clone() }
    }

    pub fn to_port(&self, port: u16) -> Self {
        Self { host: format!("{port}-{}", self.host.split_once('-').unwrap().1), ..self.clone() }
    }

    pub fn trusting(&self, ca_pem: &str) -> Self {
        Self { tls: Arc::new(trusting(Some(ca_pem)).unwrap()), ..self.clone() }
    }

    pub async fn tls(&self, version: Version) -> Result<Tls> {
        let mut config = ClientConfig::clone(&self.tls);
        config.alpn_protocols = vec![if version == Version::HTTP_2 { "h2" } else { "http/1.1" }.into()];
        let socket = TcpSocket::new_v4()?;
        if !self.source.is_unspecified() {
            socket.bind((self.source, 0).into())?;
        }
        let tcp = socket.connect(self.proxy).await?;
        tcp.set_nodelay(true)?;
        Ok(TlsConnector::from(Arc::new(config)).connect(self.host.clone().try_into()?, tcp).await?)
    }

    pub async fn connect(&self, version: Version) -> Connection {
        self.try_connect(version).await.unwrap()
    }

    pub async fn try_connect(&self, version: Version) -> Result<Connection> {
        Ok(self.speak(version, self.tls(version).await?).await)
    }

    /// HTTP/1.1 on a socket that leads to the app in some other way.
    pub async fn over(&self, socket: impl Io) -> Connection {
        self.speak(Version::HTTP_11, socket).await
    }

    async fn speak(&self, version: Version, socket: impl Io) -> Connection {
        let io = TokioIo::new(socket);
        let sender = if version == Version::HTTP_2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await.unwrap();
            tokio::spawn(connection);
            Sender::Two(sender)
        } else {
            let (sender, connection) = http1::handshake(io).await.unwrap();
            tokio::spawn(connection);
            Sender::One(sender)
        };
        Connection { sender, visitor: self.clone() }
    }

    /// On a new HTTP/1.1 connection.
    pub async fn get(&self, path: &str) -> Reply {
        self.connect(Version::HTTP_11).await.get(path).await
    }

    pub async fn post(&self, path: &str) -> Reply {
        self.connect(Version::HTTP_11).await.post(path).await
    }

    /// A refusal comes back as its reply.
    pub async fn try_websocket(&self, path: &str) -> Result<WebSocket, Reply> {
        let mut request = format!("wss://{}{path}", self.host).into_client_request().unwrap();
        request.headers_mut().insert("hatchway-token", self.credential.parse().unwrap());
        let config = Some(WebSocketConfig::default().read_buffer_size(4096));
        let opening =
            tokio_tungstenite::client_async_with_config(request, self.tls(Version::HTTP_11).await.unwrap(), config);
        match soon("a WebSocket", opening).await {
            Ok((socket, _)) => Ok(socket),
            Err(tokio_tungstenite::tungstenite::Error::Http(response)) => {
                let (head, body) = response.into_parts();
                Err(Reply { status: head.status, headers: head.headers, body: body.unwrap_or_default().into() })
            }
            Err(error) => panic!("{error}"),
        }
    }

    /// To the witness's echo.
    pub async fn websocket(&self) -> WebSocket {
        self.try_websocket("/echo").await.unwrap()
    }

    /// A request's head as bytes, with `fields` among its fields.
    pub fn head(&self, method_and_path: &str, fields: &str) -> String {
        format!(
            "{method_and_path} HTTP/1.1\r\nHost: {}\r\nHatchway-Token: {}\r\n{fields}\r\n",
            self.host, self.credential
        )
    }

    /// Sends `bytes` as they are, and reads one response's head.
    pub async fn bare(&self, bytes: &[u8]) -> (String, Tls) {
        let mut tls = self.tls(Version::HTTP_11).await.unwrap();
        tls.write_all(bytes).await.unwrap();
        tls.flush().await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(
                soon("a head", tls.read_u8()).await.unwrap_or_else(|error| panic!("{error} after {head:?}")).into(),
            );
        }
        (head, tls)
    }

    /// A WebSocket as the bytes that Hatchway takes it for.
    pub async fn upgraded(&self, path: &str) -> Tls {
        let request = self.head(&format!("GET {path}"), "Connection: Upgrade\r\nUpgrade: websocket\r\n");
        let (head, tls) = self.bare(request.as_bytes()).await;
        assert!(head.starts_with("HTTP/1.1 101"), "{head}");
        tls
    }
}

pub async fn echo(socket: &mut WebSocket, message: impl Into<Bytes>) -> Result<()> {
    let message = Message::binary(message);
    socket.send(message.clone()).await?;
    let back = soon("an echo", socket.next()).await.transpose()?;
    ensure!(back.as_ref() == Some(&message), "{:.80} came back", format!("{back:?}"));
    Ok(())
}

/// The code that it is closed with, or `None` if it ends without one.
pub async fn close_code(socket: &mut WebSocketStream<impl Io>) -> Option<u16> {
    match soon("the WebSocket to close", socket.next()).await {
        Some(Ok(Message::Close(frame))) => frame.map(|frame| frame.code.into()),
        Some(Ok(message)) => panic!("{message:?} came"),
        _ => None,
    }
}

pub struct Connection {
    sender: Sender,
    visitor: Visitor,
}

enum Sender {
    One(http1::SendRequest<Body>),
    Two(http2::SendRequest<Body>),
}

impl Connection {
    /// With the visitor's host and credential.
    pub fn request(&self, method: &str, path: &str) -> request::Builder {
        let Visitor { host, credential, .. } = &self.visitor;
        let request = Request::builder().method(method).header("hatchway-token", credential);
        match self.sender {
            Sender::One(_) => request.uri(path).header("host", host),
            Sender::Two(_) => request.uri(format!("https://{host}{path}")),
        }
    }

    pub fn holding(self, credential: &str) -> Self {
        Self { visitor: self.visitor.holding(credential), ..self }
    }

    pub fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::One(sender) => sender.is_closed(),
            Sender::Two(sender) => sender.is_closed(),
        }
    }

    /// Another handle on an HTTP/2 connection.
    pub fn share(&self) -> Self {
        let Sender::Two(sender) = &self.sender else { panic!("only HTTP/2 is shared") };
        Self { sender: Sender::Two(sender.clone()), visitor: self.visitor.clone() }
    }

    pub async fn send(&mut self, request: request::Builder, body: Body) -> Result<Response<Incoming>> {
        let request = request.body(body)?;
        Ok(match &mut self.sender {
            Sender::One(sender) => {
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Sender::Two(sender) => sender.send_request(request).await?,
        })
    }

    pub async fn exchange(&mut self, request: request::Builder, body: Body) -> Result<Reply> {
        let (head, body) = self.send(request, body).await?.into_parts();
        Ok(Reply { status: head.status, headers: head.headers, body: body.collect().await?.to_bytes() })
    }

    pub async fn get(&mut self, path: &str) -> Reply {
        soon("a reply", self.exchange(self.request("GET", path), full(""))).await.unwrap()
    }

    pub async fn post(&mut self, path: &str) -> Reply {
        soon("a reply", self.exchange(self.request("POST", path), full("body"))).await.unwrap()
    }

    /// The body of a response that must be a 200.
    pub async fn open(&mut self, path: &str) -> Incoming {
        let response = soon("a response", self.send(self.request("GET", path), full(""))).await.unwrap();
        assert_eq!(response.status(), 200);
        response.into_body()
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// The status, and Hatchway's error code if there is one.
    pub fn outcome(&self) -> (u16, &str) {
        (self.status.as_u16(), self.header("hatchway-error"))
    }

    pub fn generation(&self) -> u64 {
        assert_eq!(self.outcome(), (200, ""), "{}", self.text());
        self.header("hatchway-generation").parse().unwrap()
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("{self:?}"))
    }
}

/// A GET in plain HTTP, as of a metrics listener.
pub async fn fetch(url: &str) -> Result<Reply> {
    let uri: http::Uri = url.parse()?;
    let authority = uri.authority().unwrap().as_str();
    let (mut sender, connection) = http1::handshake(TokioIo::new(TcpStream::connect(authority).await?)).await?;
    tokio::spawn(connection);
    let request = Request::get(uri.path_and_query().unwrap().as_str()).header("host", authority).body(full(""))?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    Ok(Reply { status: head.status, headers: head.headers, body: body.collect().await?.to_bytes() })
}

/// The sum of the series of `name` that hold every one of `labels`.
pub async fn metric(url: &str, name: &str, labels: &[&str]) -> f64 {
    let scrape = fetch(url).await.unwrap();
    let series = scrape.text().lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
    let chosen = series
        .filter(|(rest, _)| (rest.is_empty() || rest.starts_with('{')) && labels.iter().all(|it| rest.contains(it)));
    chosen.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
}
