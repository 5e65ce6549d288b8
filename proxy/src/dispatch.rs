//! The path of a request: find its target, check it, send it down a tunnel, and pass the response back.

use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{BoxFuture, Either};
use hatchway_api::secret::redact;
use hatchway_api::{Code, Digest, headers, now};
use hatchway_policy::grant::Pass;
use hatchway_policy::{Purpose, Reason, Time};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode, Uri};
use http_body::Body;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;

use crate::body::{ResponseBody, Source};
use crate::decode::{Decoder, Fault};
use crate::exchange::{Tunnel, Unanswered};
use crate::grants::Entry;
use crate::journey::{Journey, Traveller};
use crate::metrics::{self, HOT};
use crate::refusal::{Form, Refusal};
use crate::target::{Target, single};
use crate::upload::Upload;
use crate::visit::Serving;
use crate::{Core, rewrite};

/// The grant is looked up and the head rewritten before there is any future, which keeps that small. The check itself is
/// in [`Errand::pooled`].
pub fn respond(
    mut request: Request<Incoming>,
    serving: Serving,
) -> impl Future<Output = Response<ResponseBody>> + Send {
    let (started, form) = (Instant::now(), Form::asked_for(request.headers()));
    let logged =
        serving.core().proxy.settings.access_log.then(|| Box::new((request.method().clone(), request.uri().clone())));
    let mut receipt = Receipt { started, form, purpose: None, entry: None, logged };
    let traveller = Traveller::Request { navigation: is_navigation(&request, form) };
    let upgrade = request.extensions_mut().remove::<OnUpgrade>();
    let (head, body) = request.into_parts();
    let found = find_entry(serving.core(), &head, &mut receipt);
    let websocket = receipt.purpose.is_some_and(Purpose::is_websocket);
    let upload = Upload::new(rewrite::request(&head, body.size_hint().exact(), websocket, serving.forwarded()), body);
    let (method, upgrade) = (head.method, upgrade.filter(|_| websocket));

    async move {
        let entry = match found {
            Ok(Either::Left(entry)) => Ok(entry),
            Ok(Either::Right(enrolment)) => enrolment.await,
            Err(refusal) => Err(refusal),
        };
        let entry = match entry {
            Ok(entry) => receipt.entry.insert(entry).clone(),
            Err(refusal) => return receipt.refused(refusal, serving),
        };
        let (core, now) = (serving.core(), now());
        let journey = Journey::new(entry, traveller, now + core.proxy.settings.hold);
        let answer = Errand { core, journey, method, upgrade, started, now, admitted: false }.run(upload).await;
        match answer {
            Ok(answered) => receipt.answered(answered, serving),
            Err(refusal) => receipt.refused(refusal, serving),
        }
    }
}

/// The cached entry for the request's credential and target, or the making of one.
type Found = Either<Arc<Entry>, BoxFuture<'static, Result<Arc<Entry>, Refusal>>>;

fn find_entry(core: &Core, head: &Parts, receipt: &mut Receipt) -> Result<Found, Refusal> {
    let Target { sandbox, purpose } = Target::of(head, &core.proxy.settings.domain)?;
    receipt.purpose = Some(purpose);
    let Some(credential) = single(&head.headers, &headers::TOKEN)?.filter(|credential| !credential.is_empty()) else {
        HOT.checkpoint.rejected(Reason::NoCredential.into());
        return Err(Refusal::rejected(Reason::NoCredential.into()));
    };
    if let Some(entry) = core.proxy.grants.find(&Digest::of(credential.as_bytes()), &sandbox, purpose) {
        return Ok(Either::Left(entry));
    }
    let id = sandbox.parse().map_err(|_| Refusal::bad_request("the sandbox's id is not valid"))?;
    let (proxy, credential) = (core.proxy.clone(), credential.to_owned());
    Ok(Either::Right(Box::pin(async move { proxy.enrol(&credential, id, purpose).await })))
}

/// What is kept of a request to answer it, count it and log it.
struct Receipt {
    started: Instant,
    form: Form,
    purpose: Option<Purpose>,
    entry: Option<Arc<Entry>>,
    /// Present if the access log is on.
    logged: Option<Box<(Method, Uri)>>,
}

impl Receipt {
    fn answered(&self, Answered { response, at }: Answered, serving: Serving) -> Response<ResponseBody> {
        self.note(response.status(), None, at);
        response.map(|source| ResponseBody { source, serving })
    }

    fn refused(&self, refusal: Refusal, serving: Serving) -> Response<ResponseBody> {
        self.note(refusal.status, Some(refusal.code), Instant::now());
        refusal.answer(self.form, self.sandbox()).map(|bytes| ResponseBody { source: Source::Whole(bytes), serving })
    }

    fn sandbox(&self) -> Option<&str> {
        self.entry.as_ref().map(|entry| entry.sandbox.id.as_str())
    }

    fn note(&self, status: StatusCode, refused: Option<Code>, ended: Instant) {
        let took = ended - self.started;
        metrics::observe_request(self.purpose, refused, took);
        let Some((method, uri)) = self.logged.as_deref() else { return };
        let token = self.entry.as_ref().and_then(|entry| entry.token_id.get()).map(|id| id.as_str());
        let port = if let Some(Purpose::ServicePort { port, .. }) = self.purpose { Some(port) } else { None };
        let (sandbox, path, status, seconds) =
            (self.sandbox(), redact(uri.path()), status.as_u16(), took.as_secs_f64());
        tracing::info!(target: "access", sandbox, port, token, %method, path, status, seconds, "request");
    }
}

/// A person opening a page, as opposed to a script in a tab that they have forgotten.
fn is_navigation(request: &Request<Incoming>, form: Form) -> bool {
    form == Form::Page
        && request.method() == Method::GET
        && request.headers().get("sec-fetch-mode").is_none_or(|mode| mode == "navigate")
}

/// One request, from its check to the head of its response.
struct Errand<'a> {
    core: &'a Arc<Core>,
    journey: Journey,
    method: Method,
    /// The client's side, if it asks for a WebSocket.
    upgrade: Option<OnUpgrade>,
    started: Instant,
    now: Time,
    admitted: bool,
}

struct Answered {
    response: Response<Source>,
    at: Instant,
}

impl Errand<'_> {
    async fn run(&mut self, mut upload: Upload) -> Result<Answered, Refusal> {
        let has_body = upload.has_body();
        if has_body && self.upgrade.is_some() {
            return Err(Refusal::bad_request("a WebSocket's request may not have a body"));
        }
        // A WebSocket always gets a tunnel of its own, and so does a replay.
        let mut may_reuse = self.upgrade.is_none();
        loop {
            let (tunnel, reused) = match self.pooled(may_reuse).await? {
                Some(tunnel) => (tunnel, true),
                None => {
                    let opened = Box::pin(self.journey.open(self.core)).await?;
                    (Tunnel::start(self.core, &self.journey.entry, opened), false)
                }
            };
            let (sent_at, spare) = (Instant::now(), upload.copy());
            tunnel.send(self.journey.entry.clone(), upload, sent_at);
            let (mut decoder, is_head) =
                (Decoder::new(self.core.proxy.settings.max_head as usize), self.method == Method::HEAD);
            let unanswered = match poll_fn(|cx| tunnel.poll_read(cx, |stream| decoder.head(stream, is_head))).await {
                Ok(head) => return self.answered(head, tunnel, decoder, sent_at),
                Err(Fault::Lost) => tunnel.unanswered(),
                Err(Fault::NotHttp) => {
                    let detail = "the app's answer is not HTTP, or its head is too large";
                    return Err(Refusal::new(Code::BadGateway, "bad_response", detail));
                }
            };
            let tries = &mut self.journey.tries;
            upload = match (unanswered, spare) {
                (Unanswered::Unsent(upload), _) if reused || tries.may_reconnect() => upload,
                (Unanswered::Unsent(_), _) => {
                    return Err(Refusal::unavailable("closed", "the connection closed before the request was sent"));
                }
                (Unanswered::TimedOut, _) => {
                    return Err(Refusal::new(
                        Code::Timeout,
                        "response_timeout",
                        "the app did not begin its response in time",
                    ));
                }
                (Unanswered::Lost, Some(spare)) if tries.may_replay(self.method.as_str(), has_body) => {
                    may_reuse = false;
                    spare
                }
                (Unanswered::Lost, _) => {
                    let detail = "the request was sent and no answer came, so it may have been carried out";
                    return Err(Refusal::new(Code::OutcomeUnknown, "no_response", detail));
                }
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
        head: Response<()>,
        tunnel: Tunnel,
        mut decoder: Decoder,
        sent_at: Instant,
    ) -> Result<Answered, Refusal> {
        let at = Instant::now();
        HOT.first_byte.observe((at - sent_at).as_secs_f64());
        let (mut head, ()) = head.into_parts();
        rewrite::response(&mut head, self.upgrade.is_some(), tunnel.generation())?;
        let source = if let Some(client) = self.upgrade.take_if(|_| head.status == StatusCode::SWITCHING_PROTOCOLS) {
            tunnel.switch(client, &decoder);
            Source::Whole(Bytes::new())
        } else {
            if self.upgrade.is_some() {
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
