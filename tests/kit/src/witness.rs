//! The app that tests and benchmarks run in sandboxes. It keeps a tally of what reaches it, which is read through a
//! Unix socket and never through Hatchway.
//!
//! | path | answer |
//! |---|---|
//! | `/` | its name |
//! | `/inspect…` | the request, as JSON |
//! | `/once/NAME/CLIENT/N` | notes that CLIENT's Nth POST has run, and that it was meant for NAME |
//! | `/delay/MS`, `/gate` | its name, after that long or once the gate is open |
//! | `/download/BYTES`, `/chunks/BYTES` | the pattern, with and without a length |
//! | `/upload`, `/upload-after-gate` | how many bytes of the pattern came |
//! | `/events`, `/one-event` | a count that never ends; one event and then silence |
//! | `/tally`, `/file/PATH`, `/vsock/PORT` | in a VM: the tally, a file, and what a local VSOCK port says |
//! | `/trailers` | a body, and the request's trailers as its own |
//! | `/echo` | a WebSocket echo |
//! | `/bytes/…` | an upgrade, and then bare bytes |
//! | `/say`, `/say-and-hold`, `/say-slowly` | the bytes in the field `x-say`, with `|` for CRLF, whether or not they are HTTP |

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use procfs::process::{FDTarget, Process, all_processes};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use crate::pattern::Pattern;
use crate::web::{Body, full, streamed};

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Tally {
    pub connections: u64,
    pub open: u64,
    /// Connections that ended in an error, such as a reset.
    pub broken: u64,
    pub requests: u64,
    /// Requests that wait at the gate.
    pub waiting: u64,
    pub posts: u64,
    /// POSTs that ran twice, or out of their client's order.
    pub repeated: u64,
    /// POSTs that were meant for another witness.
    pub strays: u64,
    pub uploads_whole: u64,
    pub uploads_cut: u64,
    /// Requests to `/dialler`, by the process that made the connection.
    pub by_dialler: BTreeMap<i32, u64>,
}

struct Witness {
    name: String,
    tally: Mutex<Tally>,
    last_posts: Mutex<HashMap<String, u64>>,
    gate: watch::Sender<bool>,
}

/// The arguments are a name, two ports and a Unix socket. The second port listens on `::1` alone, if there is one.
pub fn main(arguments: impl Iterator<Item = String>) -> Result<()> {
    let arguments: Vec<_> = arguments.collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["vsock-copy", port] => return crate::vsock::copy(port.parse()?),
        ["stand-in", socket, then @ ..] => return crate::vsock::stand_in(socket.as_ref(), then),
        _ => {}
    }
    let [name, port, second, socket] = <[String; 4]>::try_from(arguments).ok().context("four arguments")?;
    hatchway_node::listen::raise_descriptor_limit();
    let (tally, last_posts, gate) = Default::default();
    let witness = Arc::new(Witness { name, tally, last_posts, gate });
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        _ = std::fs::remove_file(&socket);
        let questions = UnixListener::bind(socket)?;
        let bind = |address: String| hatchway_node::listen::bind(address.parse()?, "a port");
        let second = bind(format!("[::1]:{second}")).or_else(|_| bind(format!("127.0.0.1:{second}")))?;
        for listener in [second, bind(format!("127.0.0.1:{port}"))?] {
            tokio::spawn(witness.clone().accept(TcpListener::from_std(listener)?));
        }
        println!("{{}}");
        loop {
            let (mut asker, _) = questions.accept().await?;
            let mut question = String::new();
            asker.read_to_string(&mut question).await?;
            witness.gate.send_modify(|open| *open |= question == "open");
            let tally = serde_json::to_vec(&*witness.tally.lock())?;
            _ = asker.write_all(&tally).await;
        }
    })
}

pub(crate) async fn ask(socket: &Path, question: &str) -> Tally {
    let mut witness = UnixStream::connect(socket).await.unwrap();
    witness.write_all(question.as_bytes()).await.unwrap();
    witness.shutdown().await.unwrap();
    let mut answer = Vec::new();
    crate::soon("the witness", witness.read_to_end(&mut answer)).await.unwrap();
    serde_json::from_slice(&answer).unwrap()
}

impl Witness {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            let (tcp, from) = hatchway_node::listen::accept(&listener).await;
            self.count(|tally| (tally.connections, tally.open) = (tally.connections + 1, tally.open + 1));
            let witness = self.clone();
            tokio::spawn(async move {
                let served = witness.clone().connection(tcp, from.port()).await;
                witness.count(|tally| {
                    (tally.open, tally.broken) = (tally.open - 1, tally.broken + u64::from(served.is_err()))
                });
            });
        }
    }

    fn count(&self, change: impl FnOnce(&mut Tally)) {
        change(&mut self.tally.lock());
    }

    async fn connection(self: Arc<Self>, tcp: TcpStream, from: u16) -> Result<()> {
        let mut first = [0; 3];
        tcp.peek(&mut first).await?;
        if first == *b"PRI" {
            let service = service_fn(move |request| self.clone().respond(request, from));
            return Ok(http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(tcp), service).await?);
        }
        // Set by a request that is answered with bare bytes, or that upgrades.
        let (takeover, mut taken) = watch::channel(None::<(String, String)>);
        let witness = self.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let (witness, takeover) = (witness.clone(), takeover.clone());
            Box::pin(async move {
                witness.count(|tally| tally.requests += 1);
                let say =
                    request.headers().get("x-say").map(|say| say.to_str().unwrap_or_default().replace('|', "\r\n"));
                if say.is_some() || request.headers().contains_key("upgrade") {
                    let key = request.headers().get("sec-websocket-key").map(|key| derive_accept_key(key.as_bytes()));
                    let switch = "HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n";
                    let switch = format!(
                        "{switch}X-Target: {}\r\nSec-WebSocket-Accept: {}\r\n\r\n",
                        request.uri(),
                        key.unwrap_or_default()
                    );
                    takeover.send_replace(Some((request.uri().path().into(), say.unwrap_or(switch))));
                    std::future::pending::<()>().await;
                }
                let failed =
                    |error: anyhow::Error| Response::builder().status(500).body(full(error.to_string())).unwrap();
                Ok::<_, Infallible>(witness.respond(request, from).await.unwrap_or_else(failed))
            })
        });
        let mut http = http1::Builder::new().half_close(true).serve_connection(TokioIo::new(tcp), service);
        let (path, first) = tokio::select! {
            biased;
            served = &mut http => return Ok(served?),
            taken = taken.wait_for(Option::is_some) => taken?.clone().unwrap_or_default(),
        };
        let mut tcp = http.into_parts().io.into_inner();
        for piece in first.as_bytes().chunks(if path == "/say-slowly" { 1 } else { usize::MAX }) {
            tcp.write_all(piece).await?;
            if piece.len() == 1 {
                sleep(Duration::from_micros(1)).await;
            }
        }
        self.bare(tcp, &path).await
    }

    async fn respond(self: Arc<Self>, request: Request<Incoming>, from: u16) -> Result<Response<Body>> {
        let (head, mut body) = request.into_parts();
        // hyper closes a connection whose request it has not read to the end.
        if matches!(head.uri.path().split('/').nth(1), Some("" | "once" | "dialler" | "delay" | "gate")) {
            (&mut body).collect().await?;
        }
        let mut response = Response::builder();
        let body = match head.uri.path().split('/').skip(1).collect::<Vec<_>>()[..] {
            [""] => full(self.name.clone()),
            ["inspect", ..] => {
                let fields: Vec<_> =
                    head.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().ok())).collect();
                let body = String::from_utf8(body.collect().await?.to_bytes().into())?;
                let (method, target) = (head.method.as_str(), head.uri.to_string());
                full(
                    serde_json::json!({ "method": method, "target": target, "fields": fields, "body": body })
                        .to_string(),
                )
            }
            ["once", name, client, number] => {
                let number = number.parse()?;
                let before = self.last_posts.lock().insert(client.into(), number);
                self.count(|tally| {
                    tally.posts += 1;
                    tally.repeated += u64::from(before >= Some(number));
                    tally.strays += u64::from(name != self.name);
                });
                full(self.name.clone())
            }
            ["dialler"] => {
                let dialler = dialler(from).context("nothing holds the other end")?;
                self.count(|tally| *tally.by_dialler.entry(dialler).or_default() += 1);
                full(dialler.to_string())
            }
            ["vsock", port] => full(crate::vsock::knock(port.parse()?)?),
            ["file", ref path @ ..] => full(std::fs::read(format!("/{}", path.join("/")))?),
            ["tally"] => full(serde_json::to_vec(&*self.tally.lock())?),
            ["delay", millis] => {
                sleep(Duration::from_millis(millis.parse()?)).await;
                full(self.name.clone())
            }
            ["gate"] => {
                self.pass_gate().await;
                full(self.name.clone())
            }
            [kind @ ("download" | "chunks"), total] => {
                if kind == "download" {
                    response = response.header("content-length", total);
                }
                streamed(stream::iter(Pattern::pieces(total.parse()?)))
            }
            [kind @ ("upload" | "upload-after-gate")] => {
                if kind == "upload-after-gate" {
                    self.pass_gate().await;
                }
                let mut pattern = Pattern::default();
                while let Some(frame) = body.frame().await {
                    let frame = frame.inspect_err(|_| self.count(|tally| tally.uploads_cut += 1))?;
                    pattern.check(&frame.into_data().unwrap_or_default())?;
                }
                self.count(|tally| tally.uploads_whole += 1);
                full(pattern.0.to_string())
            }
            ["events"] => streamed(stream::iter(0_u64..).then(async |count| {
                sleep(Duration::from_millis(2)).await;
                Bytes::from(format!("data: {count}\n\n"))
            })),
            ["one-event"] => streamed(stream::iter([Bytes::from("data: 1\n\n")]).chain(stream::pending())),
            ["trailers"] => {
                let mut trailers = body.collect().await?.trailers().cloned().unwrap_or_default();
                trailers.insert("x-fields", trailers.len().into());
                trailers.insert("hatchway-error", "forged".parse()?);
                response = response.header("trailer", "x-sum, x-fields, hatchway-error");
                streamed(stream::iter([Bytes::from("body")])).with_trailers(async { Some(Ok(trailers)) }).boxed_unsync()
            }
            _ => return Ok(response.status(StatusCode::NOT_FOUND).body(full("no such path"))?),
        };
        Ok(response.body(body)?)
    }

    async fn pass_gate(&self) {
        self.count(|tally| tally.waiting += 1);
        _ = self.gate.subscribe().wait_for(|open| *open).await;
        self.count(|tally| tally.waiting -= 1);
    }

    async fn bare(&self, mut tcp: TcpStream, path: &str) -> Result<()> {
        match path {
            "/say" => {}
            "/say-and-hold" | "/say-slowly" => drop(tokio::io::copy(&mut tcp, &mut tokio::io::sink()).await?),
            // Takes all that the client sends, and answers only when the gate is open.
            "/bytes/answer-after-gate" => {
                let mut all = Vec::new();
                tcp.read_to_end(&mut all).await?;
                self.pass_gate().await;
                tcp.write_all(&all).await?;
            }
            // Ends its own half first, and then checks what the client sends.
            "/bytes/only-listen" => {
                tcp.shutdown().await?;
                let mut all = Vec::new();
                tcp.read_to_end(&mut all).await?;
                Pattern::default().check(&all)?;
                self.count(|tally| tally.uploads_whole += 1);
            }
            // A frame that announces 100 bytes and brings 4.
            "/bytes/half-a-frame" => {
                tcp.write_all(b"\x82\x64half").await?;
                tokio::io::copy(&mut tcp, &mut tokio::io::sink()).await?;
            }
            _ => {
                let config = Some(WebSocketConfig::default().read_buffer_size(4096));
                let mut socket = WebSocketStream::from_raw_socket(tcp, Role::Server, config).await;
                while let Some(message) = socket.next().await.transpose()? {
                    if message.is_binary() || message.is_text() {
                        socket.send(message).await?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// The process whose socket has the local port `port`.
fn dialler(port: u16) -> Option<i32> {
    let sockets = Process::myself().ok()?.tcp().ok()?;
    let inode = sockets.iter().find(|socket| socket.local_address.port() == port && socket.inode != 0)?.inode;
    let holds = |process: &Process| {
        process.fd().into_iter().flatten().flatten().any(|fd| matches!(fd.target, FDTarget::Socket(it) if it == inode))
    };
    Some(all_processes().ok()?.flatten().find(holds)?.pid)
}
