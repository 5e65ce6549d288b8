//! One request, from its check to the head of its response.

use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use hatchway_api::now;
use hatchway_policy::Time;
use hatchway_policy::grant::Pass;
use hatchway_policy::replay::Sent;
use http::{Method, Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;

use crate::body::Source;
use crate::decode::{Decoder, Fault};
use crate::exchange::{Tunnel, Unanswered};
use crate::grants::Entry;
use crate::journey::{Journey, Traveller};
use crate::metrics::HOT;
use crate::refusal::Refusal;
use crate::upload::Upload;
use crate::{Core, rewrite};

pub struct Errand<'a> {
    pub core: &'a Arc<Core>,
    pub journey: Journey,
    started: Instant,
    now: Time,
    admitted: bool,
    /// Until it is used, to save reading the clock again.
    admitted_at: Option<Instant>,
}

pub struct Answered {
    pub response: Response<Source>,
    pub at: Instant,
}

impl From<Response<Bytes>> for Answered {
    fn from(response: Response<Bytes>) -> Self {
        Self { response: response.map(Source::Whole), at: Instant::now() }
    }
}

/// A request for an app that speaks HTTP/1.1.
pub struct Exchange {
    pub method: Method,
    pub upload: Upload,
    /// The client's side, if it asks for a WebSocket.
    pub upgrade: Option<OnUpgrade>,
    /// Whether it is a POST that changes nothing.
    pub only_looks: bool,
}

impl<'a> Errand<'a> {
    pub fn new(core: &'a Arc<Core>, entry: Arc<Entry>, navigation: bool, started: Instant) -> Self {
        let now = now();
        let journey = Journey::new(entry, Traveller::Request { navigation }, now + core.proxy.settings.hold);
        Self { core, journey, started, now, admitted: false, admitted_at: None }
    }

    /// The check of every request, on new and kept-alive connections alike. `then` is given the pass, and the time.
    pub async fn check<T>(&mut self, then: impl Fn(Pass<'_>, Time) -> T) -> Result<T, Refusal> {
        loop {
            let checked =
                self.journey.entry.admit(&self.core.proxy.node.trust(), self.now, |pass| then(pass, self.now));
            match checked {
                Ok(found) => {
                    if !std::mem::replace(&mut self.admitted, true) {
                        HOT.checkpoint.admitted();
                        let at = *self.admitted_at.insert(Instant::now());
                        HOT.admit.observe(at - self.started);
                        self.journey.entry.sandbox.usage.request_began();
                    }
                    return Ok(found);
                }
                Err(obstacle) => Box::pin(self.journey.overcome(self.core, obstacle)).await?,
            }
            // What was spent waiting belongs to other stages.
            (self.started, self.now) = (Instant::now(), now());
        }
    }

    /// Before another try.
    pub fn set_out_again(&mut self) {
        self.now = now();
        self.journey.hold_until(self.now + self.core.proxy.settings.hold);
    }

    pub async fn exchange(
        &mut self,
        Exchange { method, mut upload, upgrade, only_looks }: Exchange,
    ) -> Result<Answered, Refusal> {
        let core = self.core;
        let sent = if only_looks {
            Sent::Look
        } else {
            Sent::Request { method: method.as_str(), has_body: upload.has_body() }
        };
        // A WebSocket always gets a tunnel of its own, and so does a replay.
        let mut may_reuse = upgrade.is_none();
        loop {
            let (tunnel, reused) =
                match self.check(|pass, now| may_reuse.then(|| core.pool.take(pass, now)).flatten()).await? {
                    Some(tunnel) => (tunnel, true),
                    None => {
                        let opened = Box::pin(self.journey.open(core)).await?;
                        (Tunnel::start(core, &self.journey.entry, opened), false)
                    }
                };
            let (sent_at, spare) =
                (self.admitted_at.take().filter(|_| reused).unwrap_or_else(Instant::now), upload.copy());
            tunnel.send(self.journey.entry.clone(), upload, sent_at);
            let (mut decoder, is_head) = (Decoder::new(core.proxy.settings.max_head as usize), method == Method::HEAD);
            let unanswered = match poll_fn(|cx| tunnel.poll_read(cx, |stream| decoder.head(stream, is_head))).await {
                Ok(head) => return self.answered(head, tunnel, decoder, sent_at, upgrade),
                Err(Fault::Lost) => tunnel.unanswered(),
                Err(Fault::NotHttp) => {
                    return Err(Refusal::bad_response("the app's answer is not HTTP, or its head is too large"));
                }
            };
            let tries = &mut self.journey.tries;
            upload = match (unanswered, spare) {
                (Unanswered::Unsent(upload), _) if reused || tries.may_reconnect() => upload,
                (Unanswered::Unsent(_), _) => return Err(Refusal::closed_early()),
                (Unanswered::Cut(cut), _) => return Err(cut.into()),
                (Unanswered::TimedOut, _) => return Err(Refusal::timed_out()),
                (Unanswered::Lost, Some(spare)) if tries.may_replay(sent) => {
                    may_reuse = false;
                    spare
                }
                (Unanswered::Lost, _) => return Err(Refusal::outcome_unknown()),
            };
            self.set_out_again();
        }
    }

    fn answered(
        &mut self,
        head: Response<()>,
        tunnel: Tunnel,
        mut decoder: Decoder,
        sent_at: Instant,
        mut upgrade: Option<OnUpgrade>,
    ) -> Result<Answered, Refusal> {
        let at = Instant::now();
        HOT.first_byte.observe(at - sent_at);
        let (mut head, ()) = head.into_parts();
        rewrite::response(&mut head, upgrade.is_some(), tunnel.generation())?;
        let source = if let Some(client) = upgrade.take_if(|_| head.status == StatusCode::SWITCHING_PROTOCOLS) {
            tunnel.switch(client, &decoder);
            Source::Whole(Bytes::new())
        } else {
            if upgrade.is_some() {
                decoder.forbid_reuse();
            }
            match decoder.whole_body() {
                Some(body) => {
                    tunnel.finish(self.core, decoder.allows_reuse(), at);
                    Source::Whole(body)
                }
                None => Source::arriving(tunnel, decoder, &self.journey.entry.sandbox),
            }
        };
        Ok(Answered { response: Response::from_parts(head, source), at })
    }
}

impl Drop for Errand<'_> {
    fn drop(&mut self) {
        if self.admitted {
            self.journey.entry.sandbox.usage.request_ended();
        }
    }
}
