//! Passes `api.<domain>` on to control's E2B routes, and to nothing else of control's.

use std::time::Duration;

use hatchway_api::internal::path;
use hatchway_api::{Code, headers};
use hatchway_client::Transport;
use http::request::Parts;
use http::{HeaderMap, Response};
use tokio::sync::Semaphore;

use crate::Proxy;
use crate::errand::Answered;
use crate::inflow::{self, Inflow};
use crate::refusal::Refusal;

const MOST_CALLS: usize = 1024;
const LARGEST_BODY: usize = 128 * 1024;
const LARGEST_ANSWER: usize = 16 << 20;
/// Longer than control waits for an orchestrator.
const CALL_LIMIT: Duration = Duration::from_secs(330);

pub struct Lifecycle {
    /// It shows no certificate, so no route that is for proxies could be reached through it.
    control: Transport,
    calls: Semaphore,
}

impl Lifecycle {
    pub fn new(control: Transport) -> Self {
        Self { control, calls: Semaphore::new(MOST_CALLS) }
    }
}

pub async fn pass_on(proxy: &Proxy, head: &Parts, body: Option<Box<Inflow>>) -> Result<Answered, Refusal> {
    let Lifecycle { control, calls } = &proxy.lifecycle;
    let body = inflow::gather(body, LARGEST_BODY, proxy.settings.head_timeout).await;
    let body = body.ok_or(Refusal::bad_request("the body is over 128 KiB, or did not arrive in time"))?;
    let _turn = calls
        .try_acquire()
        .map_err(|_| Refusal::new(Code::OverLimit, "lifecycle_calls", "too many calls are under way"))?;
    let passed = [headers::E2B_API_KEY, headers::IDEMPOTENCY_KEY]
        .map(|name| Some((name.clone(), head.headers.get(name)?.clone())));
    let target = head.uri.path_and_query().map(|it| it.as_str()).filter(|it| it.starts_with('/')).unwrap_or("/");
    let call = async {
        let path = format!("{}{target}", path::E2B);
        let response = control
            .send(head.method.clone(), &path, HeaderMap::from_iter(passed.into_iter().flatten()), body.into())
            .await?;
        let mut answer = Response::new(Default::default());
        (*answer.status_mut(), *answer.headers_mut()) = (response.status(), response.headers().clone());
        *answer.body_mut() = control.read(response, LARGEST_ANSWER).await?;
        Ok(answer)
    };
    let lost =
        Refusal::new(Code::OutcomeUnknown, "control", "control gave no answer, so the call may have been carried out");
    control.within(CALL_LIMIT, call).await.map(Answered::from).map_err(|_| lost)
}
