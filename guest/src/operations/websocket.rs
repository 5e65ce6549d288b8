//! Terminals and watches as WebSockets, on the same processes and watchers as the calls.

use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use hatchway_api::guest::Operation;
use hatchway_api::guest::files::At;
use hatchway_api::guest::process::{Pty, Start};
use hatchway_api::guest::rpc::{self, Fault, FaultCode};
use hatchway_api::guest::socket::{self, Ask, Tell};
use http::header::{CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, UPGRADE};
use http::request::Parts;
use http::{Response, StatusCode};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::output::{Piece, Reader};
use super::process::{self, Process};
use super::reply::Answer;
use super::watcher::{Seen, Watcher};
use crate::Guest;

type Socket = WebSocketStream<TokioIo<Upgraded>>;

/// The last thing to tell the client, if it is still there.
type Ending = Result<Option<Tell>, Fault>;

pub fn accept(guest: Arc<Guest>, operation: Operation, head: &mut Parts) -> Answer {
    let (Some(key), Some(upgrade)) = (head.headers.get(SEC_WEBSOCKET_KEY), head.extensions.remove::<OnUpgrade>())
    else {
        return Err(FaultCode::InvalidArgument.saying("this is a WebSocket"));
    };
    tokio::spawn(async move {
        let config = WebSocketConfig::default().read_buffer_size(4096);
        let mut socket = Socket::from_raw_socket(TokioIo::new(upgrade.await.ok()?), Role::Server, Some(config)).await;
        let last = converse(&guest, operation, &mut socket).await;
        let last =
            last.unwrap_or_else(|Fault { code, message }| Some(Tell::Error { code: code.to_string(), message }))?;
        socket.send(say(&last)).await.ok()?;
        socket.close(None).await.ok()
    });
    let switch = Response::builder().status(StatusCode::SWITCHING_PROTOCOLS).header(CONNECTION, "upgrade");
    let switch = switch.header(UPGRADE, "websocket").header(SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()));
    switch.body(Default::default()).map_err(|error| FaultCode::Internal.saying(error))
}

fn say(tell: &Tell) -> Message {
    socket::text(tell).into()
}

async fn converse(guest: &Arc<Guest>, operation: Operation, socket: &mut Socket) -> Ending {
    let Some(Ok(Message::Text(first))) = socket.next().await else { return Ok(None) };
    match (operation, rpc::parse(first.as_bytes())?) {
        (Operation::Terminal, Ask::Start { mut program, size, user, paced }) => {
            let user = guest.user(&user)?;
            if program.cmd.is_empty() {
                (program.cmd, program.args) = (user.shell.clone(), vec!["-l".into()]);
            }
            let start = Start { process: program, pty: Some(Pty { size }), paced, ..Start::default() };
            let (process, reader) = process::start(guest, &user, start)?;
            terminal(&process, reader, socket).await
        }
        (Operation::Terminal, Ask::Attach { id, offset, paced }) => match guest.processes.terminal(&id) {
            Some(process) => terminal(&process, process.output.reader(offset, paced), socket).await,
            None => Ok(Some(Tell::Gone)),
        },
        (Operation::Watch, Ask::Watch { path, recursive, user }) => {
            watch(Watcher::start(guest.user(&user)?, At { path, recursive, depth: 0 }).await?, socket).await
        }
        _ => {
            Err(FaultCode::InvalidArgument
                .saying("a terminal begins with `start` or `attach`, and a watch with `watch`"))
        }
    }
}

async fn terminal(process: &Process, reader: Reader, socket: &mut Socket) -> Ending {
    *process.absent_reader.lock() = None;
    let (mut sink, mut source) = socket.split();
    let attached = Tell::Attached { id: process.id.clone(), pid: process.about.pid, offset: reader.offset() };
    let output = async {
        let mut message = say(&attached);
        loop {
            sink.send(message).await.ok()?;
            message = match reader.next().await {
                Piece::Bytes(_, bytes) => Message::Binary(bytes),
                Piece::Skipped(bytes) => say(&Tell::Skipped { bytes }),
                Piece::End(end) => return Some(Ok(Some(Tell::Exit { code: end.shell_status() }))),
            };
        }
    };
    // A process that has ended takes no input and no size, and its exit is about to be told.
    let input = async {
        loop {
            match source.next().await?.ok()? {
                Message::Binary(bytes) => _ = process.write(bytes).await,
                Message::Text(text) => match rpc::parse(text.as_bytes()) {
                    Ok(Ask::Resize(size)) => _ = process.resize(size),
                    Ok(Ask::Signal { signal }) if process.signal(signal).is_ok() => {}
                    _ => {
                        return Some(Err(
                            FaultCode::InvalidArgument.saying("input is binary, and text is a `resize` or a `signal`")
                        ));
                    }
                },
                Message::Close(_) => return Some(Ok(None)),
                _ => {}
            }
        }
    };
    let ended = tokio::select! { ended = output => ended, ended = input => ended };
    ended.unwrap_or_else(|| {
        *process.absent_reader.lock() = Some(process.output.reader(reader.offset(), false));
        Ok(None)
    })
}

async fn watch(mut watcher: Watcher, socket: &mut Socket) -> Ending {
    let mut tell = Tell::Watching;
    while socket.send(say(&tell)).await.is_ok() {
        tell = tokio::select! {
            seen = watcher.next() => match seen {
                Seen::Changed(event) => Tell::Changed { change: event.change, path: event.name },
                Seen::Overflow => Tell::Rescan,
                Seen::Failed(fault) => return Err(fault),
            },
            _ = socket.next() => break,
        };
    }
    Ok(None)
}
