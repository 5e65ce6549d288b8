//! Ties a stream to its grant and its route for as long as it is open: ends it when either is gone, parks it when its
//! execution drains, and resumes it on the successor.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hatchway_api::now;
use hatchway_node::metrics::{ByteMeter, note_overdraft};
use hatchway_policy::grant::Lapse;
use hatchway_policy::{Execution, Signed};
use hatchway_tunnel::open::{Drain, Resume};
use hatchway_tunnel::signal::Listener;
use hatchway_tunnel::{Credit, Ending, Stream};
use tokio::time::{Sleep, sleep_until};

use crate::Core;
use crate::grants::Entry;
use crate::journey::{Journey, NO_MATCH, Opened, Traveller};
use crate::metrics::{self, Counted, PARKED};
use crate::refusal::Refusal;
use crate::sandboxes::Sandbox;
use crate::workers::{Heard, Seat};

pub struct Tether {
    pub core: Arc<Core>,
    sandbox: Arc<Sandbox>,
    listener: Listener,
    grant_listener: Listener,
    /// The one that its tunnel was opened with.
    capability: Arc<Signed>,
    seat: Option<Seat>,
    heard: Heard,
    grace: Option<Pin<Box<Sleep>>>,
    /// Whose stream it was when it parked.
    parked_for: Option<Arc<Entry>>,
    resuming: Option<BoxFuture<'static, Result<(Opened, usize), Refusal>>>,
    outdated: bool,
    meter: ByteMeter,
}

/// Authorisation and pinning belong to the request or the stream, and never to the tunnel.
#[derive(Clone, Copy)]
pub enum Use<'a> {
    None,
    /// A whole request has been sent, and no response has begun.
    Awaiting(&'a Arc<Entry>),
    Streaming(&'a Arc<Entry>),
}

impl Tether {
    pub fn new(core: Arc<Core>, sandbox: Arc<Sandbox>, opened: Opened) -> (Self, Stream) {
        let tether = Self {
            core,
            listener: sandbox.listen(),
            grant_listener: sandbox.grants_signal.listen(),
            sandbox,
            capability: opened.capability,
            seat: Some(opened.seat),
            heard: Heard::default(),
            grace: None,
            parked_for: None,
            resuming: None,
            outdated: false,
            meter: ByteMeter::default(),
        };
        (tether, Stream::charged(opened.id, opened.wire, opened.charge.expect("only a resumption has no charge")))
    }

    /// For a stream that will have no other user, so that the end of another grant does not wake it.
    pub fn belong_to(&mut self, user: &Entry) {
        self.grant_listener = user.signal.listen();
    }

    /// Whether its tunnel may take no further request.
    pub fn is_outdated(&self) -> bool {
        self.outdated
    }

    /// To be called before any byte is moved. If the tunnel is lost, the stream is left reset, with what it had taken.
    /// An error means that the user may be given nothing more.
    pub fn before(&mut self, stream: &mut Stream, cx: &mut Context<'_>, using: Use<'_>) -> Result<(), Lapse> {
        let resumed = self.poll_resumption(stream, cx);
        if self.listener.raised(cx) | self.grant_listener.raised(cx) | resumed {
            self.recheck(stream, using).inspect_err(|_| {
                stream.reset();
                stream.discard();
            })?;
        }
        if let Some(heard) = self.seat.as_mut().and_then(|seat| seat.news(cx)) {
            self.heard = heard;
            self.outdated |= heard.drain.is_some() || heard.attempt.is_some_and(|it| it != self.execution().attempt);
        }
        let pumped = stream.pump(cx).inspect_err(|broken| note_overdraft(broken, &self.sandbox.id));
        if pumped.is_ok() && (self.heard.drain.is_some() || stream.peer_end() == Some(Ending::Park)) {
            self.drain(stream, cx, using);
        }
        Ok(())
    }

    /// To be called once bytes have been moved.
    pub fn after(&mut self, stream: &mut Stream, cx: &mut Context<'_>) {
        if self.meter.update(stream.counts()) {
            self.sandbox.usage.carried();
        }
        if stream.has_tunnel() || self.seat.take().is_none() {
            return;
        }
        self.outdated = true;
        match (stream.parked(), self.parked_for.take()) {
            (Some(account), Some(entry)) => {
                let drain = self.heard.drain.map(|(drain, _)| drain);
                self.resuming = Some(resume(self.core.clone(), entry, account, self.capability.clone(), drain).boxed());
            }
            (Some(_), None) => stream.reset(),
            (None, _) => return,
        }
        cx.waker().wake_by_ref();
    }

    fn execution(&self) -> &Execution {
        &self.capability.claims().execution
    }

    fn recheck(&mut self, stream: &mut Stream, using: Use<'_>) -> Result<(), Lapse> {
        if let Use::Awaiting(entry) | Use::Streaming(entry) = using {
            entry.sustain(&self.core.proxy.node.trust())?;
        }
        if let Some(route) = self.sandbox.route().as_ref().filter(|_| stream.has_tunnel()) {
            self.outdated |= route.running().is_none_or(|placed| placed.execution != *self.execution());
            // The worker may not have heard, so the proxy does not wait for it.
            if !route.still_leads_to(self.execution()) {
                stream.reset();
            }
        }
        Ok(())
    }

    fn drain(&mut self, stream: &mut Stream, cx: &mut Context<'_>, using: Use<'_>) {
        self.outdated = true;
        stream.set_credit(Credit::AsTaken);
        let (Use::Awaiting(entry) | Use::Streaming(entry)) = using else { return };
        // A pinned response cannot be parked, so it has the grace to finish in.
        let may_finish = matches!(using, Use::Awaiting(_)) || (entry.is_pinned() && !entry.purpose.is_websocket());
        if let Some((_, grace_ends)) =
            self.heard.drain.filter(|_| may_finish && stream.peer_end() != Some(Ending::Park))
            && self.grace.get_or_insert_with(|| Box::pin(sleep_until(grace_ends))).poll_unpin(cx).is_pending()
        {
            return;
        }
        if entry.is_pinned() {
            stream.reset();
        } else if self.seat.is_some() {
            self.parked_for = Some(entry.clone());
            stream.park();
        }
    }

    /// True if the stream has just been given a new tunnel.
    fn poll_resumption(&mut self, stream: &mut Stream, cx: &mut Context<'_>) -> bool {
        let Some(Poll::Ready(resumed)) = self.resuming.as_mut().map(|resuming| resuming.poll_unpin(cx)) else {
            return false;
        };
        (self.resuming, self.grace, self.heard) = (None, None, Heard::default());
        match resumed {
            Ok((opened, own_backlog)) => {
                stream.resume(opened.id, opened.wire, own_backlog, opened.peer_backlog);
                (self.capability, self.seat) = (opened.capability, Some(opened.seat));
            }
            Err(_) => stream.reset(),
        }
        stream.has_tunnel()
    }
}

/// Gives the new tunnel, and the backlog that was stated when it was asked for.
async fn resume(
    core: Arc<Core>,
    entry: Arc<Entry>,
    account: Resume,
    drained: Arc<Signed>,
    drain: Option<Drain>,
) -> Result<(Opened, usize), Refusal> {
    let _parked = Counted::new(&PARKED);
    let hold = drain.map_or(core.proxy.settings.hold, |drain| drain.hold);
    let mut journey = Journey::new(entry, Traveller::Parked(account), now() + hold);
    let opening = async {
        if drain.is_some_and(|drain| !drain.restart) {
            journey.outwait(&core, &drained.claims().execution).await?;
        }
        journey.open(&core).await
    };
    let opened = opening.await;
    let outcome = match &opened {
        Ok(_) => "resumed",
        Err(Refusal { reason, .. }) => {
            let sandbox = journey.entry.sandbox.id.as_str();
            hatchway_node::limited!(info, sandbox, reason, "a parked stream could not be resumed");
            if *reason == NO_MATCH { NO_MATCH } else { "failed" }
        }
    };
    metrics::resumes(outcome).inc();
    Ok((opened?, account.backlog))
}
