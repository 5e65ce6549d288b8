//! The path of a request: find its target and its caller, and send it on in the way that its purpose calls for.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hatchway_api::guest::Operation;
use hatchway_api::guest::files::Query;
use hatchway_api::{Code, headers};
use hatchway_policy::exposure::{AppHost, OwnOrigin};
use hatchway_policy::{Protocol, Purpose};
use hatchway_tunnel::CHUNK;
use http::header::{CONNECTION, ORIGIN, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode, Version};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;

use crate::accept::STREAM_WINDOW;
use crate::body::ResponseBody;
use crate::browser::{self, Outlook};
use crate::caller::Caller;
use crate::credential::Credential;
use crate::errand::{Answered, Errand, Exchange};
use crate::inflow::{self, Inflow};
use crate::receipt::Receipt;
use crate::refusal::{Form, Refusal};
use crate::rewrite::Onward;
use crate::switch::Switch;
use crate::target::{self, Target};
use crate::upload::Upload;
use crate::visit::Visit;
use crate::{forward, h2c, lifecycle, reattach};

pub fn respond(request: Request<Incoming>, visit: &Arc<Visit>) -> impl Future<Output = Response<ResponseBody>> + use<> {
    let started = Instant::now();
    let (mut receipt, mut serving) = (Receipt::new(&request, &visit.core.proxy, started), visit.serve(started));
    async move {
        let is_http1 = request.version() < Version::HTTP_2;
        // What a client sends behind a WebSocket's request is no request, even if the WebSocket is refused.
        let mut is_last = !request.extensions().is_empty() && target::lists(request.headers(), &UPGRADE, "websocket");
        let mut response = match answer(request, &serving.visit, &mut receipt).await {
            Ok(answered) => {
                // An app's own refusal is no fault of the client's, unless it costs the connection.
                serving.is_fruitless =
                    (is_last || receipt.purpose.is_none()) && answered.response.status().is_client_error();
                receipt.answered(answered, serving)
            }
            Err(refusal) => {
                serving.is_fruitless = refusal.status.is_client_error();
                is_last |= refusal.is_last;
                Box::pin(receipt.refused(refusal, serving)).await
            }
        };
        if is_http1 && (is_last || response.body().serving.core().proxy.leaving.load(Relaxed)) {
            // A 101 has its own.
            response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
        }
        response
    }
}

async fn answer(request: Request<Incoming>, visit: &Arc<Visit>, receipt: &mut Receipt) -> Result<Answered, Refusal> {
    let (mut head, body) = request.into_parts();
    let (core, client, upgrade) = (&visit.core, &visit.client, head.extensions.remove::<OnUpgrade>());
    check_form(&head, visit)?;
    let window = if head.version == Version::HTTP_2 { STREAM_WINDOW } else { 2 * CHUNK };
    let mut body = Inflow::new(body, window, Some(visit));
    let (proxy, host) = (&core.proxy, target::host(&head)?);
    if target::is_api(host, &proxy.settings.domain) {
        receipt.form = Form::E2b;
        let answered = Box::pin(lifecycle::pass_on(proxy, &head, body)).await?;
        // The call has been made, so it is answered even if there is no room to keep the connection.
        _ = answered.response.status().is_success().then(|| visit.vouch());
        return Ok(answered);
    }
    let own = OwnOrigin { host, is_plain: client.is_plain };
    let (target, credential) = match Target::of(&head, host, &proxy.settings.domain)? {
        Some(target) => {
            receipt.aim(&target, head.headers.get(ORIGIN));
            match Credential::of(&head, &target)? {
                Credential::None if target.operation.is_some() => Box::pin(signed(visit, &head, Some(target))).await?,
                credential => (target, credential),
            }
        }
        None if client.is_local => Box::pin(signed(visit, &head, None)).await?,
        None => return Err(target::UNADDRESSED),
    };
    if matches!(credential, Credential::None)
        && browser::is_preflight(&head)
        && let Ok(route) = Box::pin(visit.look_out(&target.sandbox)).await
        && !route.exposure.is_public(&proxy.node.trust().rules.policy, target.purpose)
        && let Some(allowed) = browser::preflight(&head, &route)
    {
        return Ok(allowed.into());
    }
    if target.purpose.port().is_none() && target.operation.is_none() {
        return Err(Refusal::new(Code::Forbidden, "operation", "there is no such control operation"));
    }

    let Caller { entry, route, waited } = match visit.recognise(&credential, &target) {
        Some(caller) => caller,
        None => Box::pin(visit.identify(&credential, &target, || browser::fetch(&head, own))).await?,
    };
    let (purpose, navigation) = (entry.purpose, browser::is_navigation(&head, receipt.form));
    (receipt.purpose, receipt.entry) = (Some(purpose), Some(entry.clone()));
    visit.vouch()?;
    body.iter_mut().try_for_each(|body| body.charge_to(entry.sandbox.account()))?;
    if let (Credential::Link(token), true) = (&credential, navigation) {
        return browser::redeem(&head, host, token).map(Into::into);
    }
    let local_port = purpose.port().filter(|_| route.exposure.host == AppHost::Localhost);
    let localhost = local_port.map(|port| format!("localhost:{port}"));
    receipt.outlook = Some(Outlook {
        is_guarded: matches!(credential, Credential::Link(_) | Credential::Cookie(_))
            && !route.exposure.is_public(&proxy.node.trust().rules.policy, purpose),
        localhost: local_port.map(|port| (port, format!("{}://{host}", client.scheme(&head.headers)))),
        route,
    });
    let onward = Onward { head: &head, own, client, purpose, localhost: localhost.as_deref() };
    let mut errand = Errand::new(core, entry, navigation, if waited { Instant::now() } else { receipt.started });

    if body.is_some() && target::is_websocket(&head) {
        return Err(Refusal::bad_request("a WebSocket's request may not have a body"));
    }
    let upload = match (purpose, target.operation) {
        (Purpose::ServicePort { protocol: Protocol::H2c, .. }, _) => {
            return Box::pin(h2c::exchange(&mut errand, &visit.h2c, onward.http2()?, body)).await;
        }
        (Purpose::ServicePort { protocol: Protocol::Tcp, .. }, _) => {
            return Box::pin(forward::open(&mut errand, Switch::of(&head, upgrade, headers::TCP_PROTOCOL)?)).await;
        }
        (_, Some(operation)) if operation.is_websocket() => {
            let switch = Switch::of(&head, upgrade, hatchway_api::guest::socket::PROTOCOL)?;
            return Box::pin(reattach::open(&mut errand, operation, switch)).await;
        }
        (_, Some(operation)) if operation.only_looks() => {
            errand.check(|_, _| ()).await?;
            let body = Box::pin(inflow::gather(body, CHUNK, proxy.settings.head_timeout)).await;
            let body = body.ok_or(Refusal::bad_request("the body is over 64 KiB, or did not arrive in time"))?;
            Upload::whole(|length| onward.http1(length), body)
        }
        _ => Upload::new(|length| onward.http1(length), body),
    };
    let (only_looks, upgrade) =
        (target.operation.is_some_and(Operation::only_looks), upgrade.filter(|_| purpose.is_websocket()));
    // The rest of the head goes here, and hyper has its buffer back.
    let method = { head }.method;
    errand.exchange(Exchange { method, upload, upgrade, only_looks }).await
}

/// What hyper lets pass.
fn check_form(head: &Parts, visit: &Visit) -> Result<(), Refusal> {
    if visit.is_ambiguous.load(Relaxed) && head.headers.contains_key(TRANSFER_ENCODING) {
        return Err(Refusal::bad_request("the request has both Content-Length and Transfer-Encoding"));
    }
    let fields = || head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum::<usize>();
    let target = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    if head.version == Version::HTTP_2 && target + fields() > visit.core.proxy.settings.max_head as usize {
        let refusal = Refusal::bad_request("the request's head is too large (--max-head)");
        return Err(Refusal { status: StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, ..refusal });
    }
    Ok(())
}

/// For a request with no other credential. With no target too, control looks for the sandbox: an SDK that is given one
/// URL for all of them leaves it out.
async fn signed<'a>(
    visit: &Visit,
    head: &'a Parts,
    target: Option<Target<'a>>,
) -> Result<(Target<'a>, Credential<'a>), Refusal> {
    let operation =
        Operation::of(&head.method, head.uri.path()).filter(|it| matches!(it, Operation::Download | Operation::Upload));
    let Some((operation, query)) = operation.zip(Query::of(&head.uri).ok().filter(|query| query.signature.is_some()))
    else {
        return Ok((target.ok_or(target::UNADDRESSED)?, Credential::None));
    };
    let (token, sandbox) = visit.signer(target.as_ref().map(|target| &*target.sandbox), operation, query).await?;
    Ok((Target::control(sandbox.to_string().into(), Some(operation)), Credential::Signed(token)))
}
