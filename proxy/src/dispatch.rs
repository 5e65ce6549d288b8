//! The path of a request: find its target and its caller, and send it on in the way that its purpose calls for.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hatchway_api::guest::Operation;
use hatchway_api::guest::files::Query;
use hatchway_api::{Code, headers};
use hatchway_policy::exposure::{AppHost, OwnOrigin};
use hatchway_policy::{Protocol, Purpose};
use http::header::{CONNECTION, ORIGIN};
use http::request::Parts;
use http::{HeaderValue, Request, Response, Version};
use http_body::Body;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;

use crate::body::ResponseBody;
use crate::browser::{self, Outlook};
use crate::caller::Caller;
use crate::credential::Credential;
use crate::errand::{Answered, Errand, Exchange};
use crate::receipt::Receipt;
use crate::refusal::{Form, Refusal};
use crate::rewrite::Onward;
use crate::switch::Switch;
use crate::target::{self, Target};
use crate::upload::Upload;
use crate::visit::Serving;
use crate::{Proxy, forward, h2c, lifecycle, reattach};

pub async fn respond(request: Request<Incoming>, serving: Serving) -> Response<ResponseBody> {
    let mut receipt = Receipt::new(&request, &serving.core().proxy);
    let is_http1 = request.version() < Version::HTTP_2;
    let mut response = match answer(request, &serving, &mut receipt).await {
        Ok(answered) => receipt.answered(answered, serving),
        Err(refusal) => Box::pin(receipt.refused(refusal, serving)).await,
    };
    if is_http1 && response.body().serving.core().proxy.leaving.load(Relaxed) {
        // A 101 has its own.
        response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
    }
    response
}

async fn answer(request: Request<Incoming>, serving: &Serving, receipt: &mut Receipt) -> Result<Answered, Refusal> {
    let (mut head, body) = request.into_parts();
    let (core, upgrade) = (serving.core(), head.extensions.remove::<OnUpgrade>());
    let (proxy, host) = (&core.proxy, target::host(&head)?);
    if target::is_api(host, &proxy.settings.domain) {
        receipt.form = Form::E2b;
        return Box::pin(lifecycle::pass_on(proxy, &head, body)).await;
    }
    let own = OwnOrigin { host, is_plain: serving.client().is_plain };
    let (target, credential) = match Target::of(&head, host, &proxy.settings.domain)? {
        Some(target) => {
            receipt.aim(&target, head.headers.get(ORIGIN));
            match Credential::of(&head, &target)? {
                Credential::None if target.operation.is_some() => Box::pin(signed(proxy, &head, Some(target))).await?,
                credential => (target, credential),
            }
        }
        None if serving.client().is_local => Box::pin(signed(proxy, &head, None)).await?,
        None => return Err(target::UNADDRESSED),
    };
    if matches!(credential, Credential::None)
        && browser::is_preflight(&head)
        && let Ok(route) = Box::pin(proxy.look_out(&target.sandbox)).await
        && !route.exposure.is_public(&proxy.node.trust().rules.policy, target.purpose)
        && let Some(allowed) = browser::preflight(&head, &route)
    {
        return Ok(allowed.into());
    }
    if target.purpose.port().is_none() && target.operation.is_none() {
        return Err(Refusal::new(Code::Forbidden, "operation", "there is no such control operation"));
    }

    let Caller { entry, route, waited } = proxy.identify(&credential, &target, || browser::fetch(&head, own)).await?;
    let (purpose, navigation) = (entry.purpose, browser::is_navigation(&head, receipt.form));
    (receipt.purpose, receipt.entry) = (Some(purpose), Some(entry.clone()));
    if let (Credential::Link(token), true) = (&credential, navigation) {
        return browser::redeem(&head, host, token).map(Into::into);
    }
    let local_port = purpose.port().filter(|_| route.exposure.host == AppHost::Localhost);
    let localhost = local_port.map(|port| format!("localhost:{port}"));
    receipt.outlook = Some(Outlook {
        is_guarded: matches!(credential, Credential::Link(_) | Credential::Cookie(_))
            && !route.exposure.is_public(&proxy.node.trust().rules.policy, purpose),
        localhost: local_port.map(|port| (port, format!("{}://{host}", serving.client().scheme(&head.headers)))),
        route,
    });
    let onward = Onward { head: &head, own, client: serving.client(), purpose, localhost: localhost.as_deref() };
    let mut errand = Errand::new(core, entry, navigation, if waited { Instant::now() } else { receipt.started });

    if body.size_hint().exact() != Some(0) && target::is_websocket(&head) {
        return Err(Refusal::bad_request("a WebSocket's request may not have a body"));
    }
    let upload = match (purpose, target.operation) {
        (Purpose::ServicePort { protocol: Protocol::H2c, .. }, _) => {
            return Box::pin(h2c::exchange(&mut errand, serving.h2c(), onward.http2()?, body)).await;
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
            Box::pin(Upload::gathered(|length| onward.http1(Some(length)), body, proxy.settings.head_timeout)).await?
        }
        _ => Upload::new(onward.http1(body.size_hint().exact()), body),
    };
    let (only_looks, upgrade) =
        (target.operation.is_some_and(Operation::only_looks), upgrade.filter(|_| purpose.is_websocket()));
    // The rest of the head goes here, and hyper has its buffer back.
    let method = { head }.method;
    errand.exchange(Exchange { method, upload, upgrade, only_looks }).await
}

/// For a request with no other credential. With no target too, control looks for the sandbox: an SDK that is given one
/// URL for all of them leaves it out.
async fn signed<'a>(
    proxy: &Arc<Proxy>,
    head: &'a Parts,
    target: Option<Target<'a>>,
) -> Result<(Target<'a>, Credential<'a>), Refusal> {
    let operation =
        Operation::of(&head.method, head.uri.path()).filter(|it| matches!(it, Operation::Download | Operation::Upload));
    let Some((operation, query)) = operation.zip(Query::of(&head.uri).ok().filter(|query| query.signature.is_some()))
    else {
        return Ok((target.ok_or(target::UNADDRESSED)?, Credential::None));
    };
    let (token, sandbox) = proxy.signer(target.as_ref().map(|target| &*target.sandbox), operation, query).await?;
    Ok((Target::control(sandbox.to_string().into(), Some(operation)), Credential::Signed(token)))
}
