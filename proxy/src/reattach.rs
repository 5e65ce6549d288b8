//! Terminals and watches. The proxy ends the client's WebSocket and keeps one of its own to the guest, which it makes
//! again when that is lost.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, SinkExt, StreamExt};
use hatchway_api::guest::Operation;
use hatchway_api::guest::socket::{self, Ask, Tell};
use hatchway_api::{Code, now};
use hatchway_client::websocket::config;
use hatchway_tunnel::pipe::Pipe;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::{WebSocketStream, client_async_with_config};

use crate::errand::{Answered, Errand};
use crate::grants::Entry;
use crate::journey::{Journey, Traveller};
use crate::refusal::Refusal;
use crate::switch::{ClientSocket, Switch};
use crate::{Core, pipe};

const RETRY_AFTER: Duration = Duration::from_millis(100);
const GOODBYE_LIMIT: Duration = Duration::from_secs(1);

pub async fn open(errand: &mut Errand<'_>, operation: Operation, switch: Switch) -> Result<Answered, Refusal> {
    errand.check(|_, _| ()).await?;
    let leg = Leg::open(errand.core, &mut errand.journey, operation).await?;
    let (core, user) = (errand.core, &errand.journey.entry);
    let session =
        Session { core: core.clone(), user: user.clone(), operation, asked: Asked::default(), seen: Seen::default() };
    Ok(switch.answer(core, user, leg.generation, |client| session.run(client, leg).boxed()))
}

/// One WebSocket to one execution's guest.
struct Leg {
    socket: WebSocketStream<Pipe>,
    generation: u64,
}

impl Leg {
    async fn open(core: &Arc<Core>, journey: &mut Journey, operation: Operation) -> Result<Self, Refusal> {
        let opened = journey.open(core).await?;
        let generation = opened.capability.claims().execution.generation;
        let (url, pipe) =
            (format!("ws://guest{}", operation.route().1), pipe::start(core, journey.entry.clone(), opened));
        let greeted = timeout(core.proxy.settings.hold, client_async_with_config(url, pipe, Some(config()))).await;
        let (socket, _) = greeted
            .ok()
            .and_then(Result::ok)
            .ok_or(Refusal::unavailable("guest", "the guest did not take the WebSocket"))?;
        Ok(Self { socket, generation })
    }
}

struct Session {
    core: Arc<Core>,
    user: Arc<Entry>,
    operation: Operation,
    asked: Asked,
    seen: Seen,
}

/// What of the client's is said again to a new leg. Input never is.
#[derive(Default)]
struct Asked {
    first: Option<Ask>,
    size: Option<Ask>,
}

/// How far the client has been brought.
#[derive(Default)]
struct Seen {
    terminal: Option<String>,
    offset: u64,
    is_watching: bool,
}

impl Session {
    async fn run(mut self, client: &mut ClientSocket, mut leg: Leg) -> CloseCode {
        loop {
            if self.relay(client, &mut leg).await.is_some() {
                _ = timeout(GOODBYE_LIMIT, async { (leg.socket.close(None).await, leg.socket.next().await) }).await;
                return CloseCode::Normal;
            }
            drop(leg);
            leg = match self.reattach().await {
                Ok(leg) => leg,
                Err(Refusal { code, detail, .. }) => {
                    _ = client
                        .send(socket::text(&Tell::Error { code: code.to_string(), message: detail.into() }).into())
                        .await;
                    return CloseCode::Restart;
                }
            };
        }
    }

    /// `None` if the leg was lost.
    async fn relay(&mut self, client: &mut ClientSocket, leg: &mut Leg) -> Option<()> {
        let ((mut to_client, mut from_client), (mut to_guest, mut from_guest)) =
            (client.split(), (&mut leg.socket).split());
        let Self { asked, seen, .. } = self;
        let upward = async {
            while let Some(Ok(message)) = from_client.next().await {
                match &message {
                    Message::Text(text) => asked.note(text),
                    Message::Binary(_) => {}
                    Message::Close(_) => break,
                    _ => continue,
                }
                // Only the other half gives the leg up, so that it first passes on all that arrived.
                if to_guest.send(message).await.is_err() {
                    std::future::pending().await
                }
            }
        };
        let downward = async {
            loop {
                let (message, is_last) = match from_guest.next().await?.ok()? {
                    Message::Binary(output) => {
                        seen.offset = seen.offset.saturating_add(output.len() as u64);
                        (Message::Binary(output), false)
                    }
                    Message::Text(text) => {
                        match serde_json::from_str::<Tell>(&text).map(|tell| seen.note(tell, leg.generation)) {
                            Ok(tell) => (socket::text(&tell).into(), tell.is_last()),
                            Err(_) => (Message::Text(text), false),
                        }
                    }
                    Message::Close(_) => return Some(()),
                    _ => continue,
                };
                if to_client.send(message).await.is_err() || is_last {
                    return Some(());
                }
            }
        };
        tokio::select! {
            () = upward => Some(()),
            ended = downward => ended,
        }
    }

    async fn reattach(&self) -> Result<Leg, Refusal> {
        if self.user.is_pinned() {
            return Err(Refusal::new(
                Code::StaleExecution,
                "pinned",
                "the stream was lost, and a capability follows no other execution",
            ));
        }
        let again = match (self.asked.first.clone(), self.seen.terminal.clone()) {
            (Some(Ask::Start { paced, .. } | Ask::Attach { paced, .. }), Some(id)) => {
                Some(Ask::Attach { id, offset: self.seen.offset, paced })
            }
            (Some(Ask::Start { .. }), None) => return Err(Refusal::outcome_unknown()),
            (first, _) => first,
        };
        let deadline = now() + self.core.proxy.settings.hold;
        loop {
            // Also before the first try, so that a guest which drops every leg cannot keep the proxy busy.
            sleep(RETRY_AFTER).await;
            let mut journey = Journey::new(self.user.clone(), Traveller::Returning, deadline);
            match Leg::open(&self.core, &mut journey, self.operation).await {
                Ok(mut leg) => {
                    for ask in again.iter().chain(&self.asked.size) {
                        // A leg that is lost again shows when it is read.
                        _ = leg.socket.send(socket::text(ask).into()).await;
                    }
                    return Ok(leg);
                }
                Err(refusal)
                    if matches!(refusal.code, Code::Unavailable | Code::EndpointUnverified) && now() < deadline => {}
                Err(refusal) => return Err(refusal),
            }
        }
    }
}

impl Asked {
    fn note(&mut self, text: &str) {
        match serde_json::from_str(text) {
            Ok(size @ Ask::Resize(_)) => self.size = Some(size),
            Ok(ask) => _ = self.first.get_or_insert(ask),
            Err(_) => {}
        }
    }
}

impl Seen {
    /// What the client is told in its place.
    fn note(&mut self, tell: Tell, generation: u64) -> Tell {
        match tell {
            Tell::Attached { ref id, offset, .. } => {
                self.offset = offset;
                if self.terminal.replace(id.clone()).is_some() { Tell::Reattached { generation, offset } } else { tell }
            }
            Tell::Skipped { bytes } => {
                self.offset = self.offset.saturating_add(bytes);
                tell
            }
            Tell::Watching if std::mem::replace(&mut self.is_watching, true) => Tell::Rescan,
            tell => tell,
        }
    }
}
