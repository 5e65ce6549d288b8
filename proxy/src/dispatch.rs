//! The path of a request: find its target, check it, send it down a tunnel, and pass the response back.

use std::sync::Arc;

use bytes::Bytes;
use hatchway_api::{Code, Digest, headers, now};
use hatchway_policy::grant::Pass;
use hatchway_policy::replay::is_replayable;
use hatchway_policy::{Purpose, Reason, Rejection, Time};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use http_body::Body;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::body::{RequestBody, ResponseBody};
use crate::exchange::Tunnel;
use crate::grants::Entry;
use crate::journey::{Journey, Traveller};
use crate::metrics::{self, HOT};
use crate::refusal::{Form, Refusal};
use crate::target::{Target, single};
use crate::visit::Serving;
use crate::{Core, rewrite};

pub async fn respond(request: Request<Incoming>, serving: Serving) -> Response<ResponseBody> {
    let started = Instant::now();
    let core = serving.core();
    let (mut head, body) = request.into_parts();
    let form = Form::asked_for(&head.headers);
    let logged = core.proxy.settings.access_log.then(|| Box::new((head.method.clone(), head.uri.clone())));
    let mut purpose = None;
    let (entry, answer) = match find_entry(core, &head, &mut purpose).await {
        Err(refusal) => (None, Err(refusal)),
        Ok(entry) => {
            let navigation = is_navigation(&head, form);
            let websocket = entry.is_websocket();
            let upgrade = head.extensions.remove::<OnUpgrade>().filter(|_| websocket);
            let body = RequestBody::new(body);
            rewrite::request(&mut head, !body.is_end_stream(), websocket, serving.forwarded());
            let now = now();
            let journey = Journey::new(entry, Traveller::Request { navigation }, now + core.proxy.settings.hold);
            let mut errand = Errand { core, journey, upgrade, started, now, admitted: false };
            let answer = errand.run(Request::from_parts(head, body)).await;
            (Some(errand.journey.entry.clone()), answer)
        }
    };

    let ended = answer.as_ref().map_or_else(|_| Instant::now(), |answered| answered.at);
    metrics::observe_request(purpose, answer.as_ref().err().map(|refusal| refusal.code), ended - started);
    let response = match (answer, &entry) {
        (Ok(Answered { response, .. }), _) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
            response.map(|_| ResponseBody::own(Bytes::new(), serving))
        }
        (Ok(Answered { response, tunnel, .. }), Some(entry)) => {
            response.map(|body| ResponseBody::of_app(body, tunnel, &entry.sandbox, serving))
        }
        (Ok(_), None) => unreachable!("an answer comes only through an entry"),
        (Err(refusal), _) => {
            let response = refusal.answer(form, entry.as_ref().map(|entry| entry.sandbox.id.as_str()));
            response.map(|bytes| ResponseBody::own(bytes, serving))
        }
    };
    if let Some(logged) = logged {
        let (method, uri) = *logged;
        let sandbox = entry.as_ref().map(|entry| entry.sandbox.id.as_str());
        let token = entry.as_ref().and_then(|entry| entry.token_id.get()).map(|id| id.as_str());
        let port = if let Some(Purpose::ServicePort { port, .. }) = purpose { Some(port) } else { None };
        let (status, seconds) = (response.status().as_u16(), (ended - started).as_secs_f64());
        tracing::info!(target: "access", sandbox, port, token, %method, path = uri.path(), status, seconds, "request");
    }
    response
}

async fn find_entry(core: &Core, head: &Parts, purpose: &mut Option<Purpose>) -> Result<Arc<Entry>, Refusal> {
    let proxy = &core.proxy;
    let target = Target::of(head, &proxy.settings.domain)?;
    *purpose = Some(target.purpose);
    let Some(credential) = single(&head.headers, &headers::TOKEN)?.filter(|credential| !credential.is_empty()) else {
        HOT.checkpoint.rejected(Reason::NoCredential.into());
        return Err(Refusal::rejected(Rejection::Deny(Reason::NoCredential)));
    };
    match proxy.grants.find(&Digest::of(credential.as_bytes()), &target.sandbox, target.purpose) {
        Some(entry) => Ok(entry),
        None => {
            let id = target.sandbox.parse().map_err(|_| Refusal::bad_request("the sandbox's id is not valid"))?;
            Box::pin(proxy.enrol(credential, id, target.purpose)).await
        }
    }
}

/// A person opening a page, as opposed to a script in a tab that they have forgotten.
fn is_navigation(head: &Parts, form: Form) -> bool {
    form == Form::Page
        && head.method == Method::GET
        && head.headers.get("sec-fetch-mode").is_none_or(|mode| mode == "navigate")
}

/// One request, from its check to the head of its response.
struct Errand<'a> {
    core: &'a Arc<Core>,
    journey: Journey,
    /// The client's side, if it asks for a WebSocket.
    upgrade: Option<OnUpgrade>,
    started: Instant,
    now: Time,
    admitted: bool,
}

struct Answered {
    response: Response<Incoming>,
    /// Absent if it may not be used again.
    tunnel: Option<Tunnel>,
    at: Instant,
}

impl Errand<'_> {
    async fn run(&mut self, mut request: Request<RequestBody>) -> Result<Answered, Refusal> {
        let has_body = !request.body().is_end_stream();
        if has_body && self.upgrade.is_some() {
            return Err(Refusal::bad_request("a WebSocket's request may not have a body"));
        }
        // A WebSocket always gets a tunnel of its own, and so does a replay.
        let mut may_reuse = self.upgrade.is_none();
        loop {
            let (mut tunnel, reused, switch) = match self.pooled(may_reuse).await? {
                Some(tunnel) => (tunnel, true, None),
                None => {
                    let opened = Box::pin(self.journey.open(self.core)).await?;
                    let (switch, switched) = self.upgrade.is_some().then(oneshot::channel).unzip();
                    (Tunnel::start(self.core, &self.journey.entry, opened, switched), false, switch)
                }
            };
            let sent_at = Instant::now();
            let spare = is_replayable(request.method().as_str(), has_body).then(|| copy(&request));
            tunnel.shared.begin(self.journey.entry.clone(), has_body, sent_at);
            request.body_mut().tunnel = has_body.then(|| tunnel.shared.clone());

            let mut failure = match tunnel.sender.try_send_request(request).await {
                Ok(response) => return self.answered(response, tunnel, switch, sent_at),
                Err(failure) => failure,
            };
            let tries = &mut self.journey.tries;
            request = match (failure.take_message(), spare) {
                (Some(unsent), _) if reused || tries.may_reconnect() => unsent,
                (Some(_), _) => {
                    return Err(Refusal::unavailable("closed", "the connection closed before the request was sent"));
                }
                _ if tunnel.shared.timed_out() => {
                    return Err(Refusal::new(
                        Code::Timeout,
                        "response_timeout",
                        "the app did not begin its response in time",
                    ));
                }
                _ if failure.error().is_parse() => {
                    return Err(Refusal::new(
                        Code::BadGateway,
                        "bad_response",
                        "the app's answer is not HTTP, or its head is too large",
                    ));
                }
                (None, Some(spare)) if tries.may_replay(spare.method().as_str(), has_body) => {
                    may_reuse = false;
                    spare
                }
                _ => return Err(outcome_unknown()),
            };
            self.now = now();
            self.journey.hold_until(self.now + self.core.proxy.settings.hold);
        }
    }

    /// The check of every request, on new and kept-alive connections alike. Then an idle tunnel, if there is one.
    async fn pooled(&mut self, may_reuse: bool) -> Result<Option<Tunnel>, Refusal> {
        loop {
            let (pool, now) = (&self.core.pool, self.now);
            let take = |pass: Pass<'_>| may_reuse.then(|| pool.take(pass, now)).flatten();
            let checked = self.journey.entry.admit(&self.core.proxy.node.trust(), now, take);
            match checked {
                Ok(tunnel) => {
                    if !std::mem::replace(&mut self.admitted, true) {
                        HOT.checkpoint.admitted();
                        HOT.admit.observe(self.started.elapsed().as_secs_f64());
                        self.journey.entry.sandbox.usage.request_began();
                    }
                    return Ok(tunnel);
                }
                Err(obstacle) => Box::pin(self.journey.overcome(self.core, obstacle)).await?,
            }
            // What was spent waiting belongs to other stages.
            (self.started, self.now) = (Instant::now(), hatchway_api::now());
        }
    }

    fn answered(
        &mut self,
        response: Response<Incoming>,
        tunnel: Tunnel,
        switch: Option<oneshot::Sender<OnUpgrade>>,
        sent_at: Instant,
    ) -> Result<Answered, Refusal> {
        let at = Instant::now();
        HOT.first_byte.observe((at - sent_at).as_secs_f64());
        tunnel.shared.responding(at);
        let (mut head, body) = response.into_parts();
        rewrite::response(&mut head, switch.is_some(), tunnel.shared.generation.clone())?;
        let tunnel = switch.is_none().then_some(tunnel);
        if let (Some(switch), Some(upgrade), StatusCode::SWITCHING_PROTOCOLS) =
            (switch, self.upgrade.take(), head.status)
        {
            switch.send(upgrade).map_err(|_| outcome_unknown())?;
        }
        Ok(Answered { response: Response::from_parts(head, body), tunnel, at })
    }
}

impl Drop for Errand<'_> {
    fn drop(&mut self) {
        if self.admitted {
            self.journey.entry.sandbox.usage.request_ended();
        }
    }
}

fn copy(request: &Request<RequestBody>) -> Request<RequestBody> {
    let mut copy = Request::new(RequestBody::default());
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    copy
}

fn outcome_unknown() -> Refusal {
    Refusal::new(
        Code::OutcomeUnknown,
        "no_response",
        "the request was sent and no answer came, so it may have been carried out",
    )
}
