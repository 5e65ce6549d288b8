//! HTTP/2 to the app, as gRPC needs. Each client's connection has its own to the app for each credential, so the app's
//! limit on streams falls on each client as it would with no proxy.

use std::sync::Arc;

use bytes::Bytes;
use hatchway_policy::replay::Sent;
use hatchway_policy::{Signed, Time};
use hatchway_tunnel::{CHUNK, WINDOW};
use http::{Request, Response};
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::body::Source;
use crate::errand::{Answered, Errand};
use crate::grants::Entry;
use crate::inflow::{Cut, Inflow};
use crate::metrics::HOT;
use crate::refusal::Refusal;
use crate::{accept, pipe, rewrite};

const MOST_KEPT: usize = 64;
/// The most response body that one connection can have waiting.
const CONNECTION_WINDOW: u32 = 16 << 20;

type Upload = BoxBody<Bytes, Cut>;

/// One client's.
#[derive(Default)]
pub struct Connections(Mutex<Vec<(Arc<Entry>, Arc<Place>)>>);

/// Locked while it is opened, so that requests share that.
type Place = tokio::sync::Mutex<Option<Connection>>;

#[derive(Clone)]
struct Connection {
    sender: SendRequest<Upload>,
    /// The one that its tunnel was opened with.
    capability: Arc<Signed>,
}

impl Connection {
    fn takes_request(&self, checked: &Signed, now: Time) -> bool {
        let claims = self.capability.claims();
        claims.execution == checked.claims().execution && now < claims.expires() && !self.sender.is_closed()
    }
}

impl Connections {
    fn place(&self, user: &Arc<Entry>) -> Arc<Place> {
        let mut all = self.0.lock();
        let place = all.iter().position(|(entry, _)| Arc::ptr_eq(entry, user)).unwrap_or_else(|| {
            all.truncate(MOST_KEPT - 1);
            all.insert(0, (user.clone(), Arc::default()));
            0
        });
        all[place].1.clone()
    }

    async fn find(&self, errand: &mut Errand<'_>) -> Result<Connection, Refusal> {
        let (checked, now) = errand.check(|pass, now| (pass.capability().clone(), now)).await?;
        let place = self.place(&errand.journey.entry);
        let mut place = place.lock().await;
        if let Some(connection) = place.as_ref().filter(|connection| connection.takes_request(&checked, now)) {
            return Ok(connection.clone());
        }
        let opened = errand.journey.open(errand.core).await?;
        let capability = opened.capability.clone();
        let app = TokioIo::new(pipe::start(errand.core, errand.journey.entry.clone(), opened));
        let mut http = Builder::new(TokioExecutor::new());
        http.initial_stream_window_size(WINDOW as u32).initial_connection_window_size(CONNECTION_WINDOW);
        http.max_send_buf_size(2 * CHUNK).max_header_list_size(errand.core.proxy.settings.max_head);
        let (sender, frames) = http.handshake(app).await.map_err(|_| Refusal::closed_early())?;
        tokio::spawn(frames);
        Ok(place.insert(Connection { sender, capability }).clone())
    }
}

pub async fn exchange(
    errand: &mut Errand<'_>,
    connections: &Connections,
    head: Request<()>,
    body: Option<Box<Inflow>>,
) -> Result<Answered, Refusal> {
    let has_body = body.is_some();
    let body = body.map(|body| {
        body.map_frame(|mut frame| {
            frame.trailers_mut().map(rewrite::request_trailers);
            frame
        })
    });
    // A call with a body may rightly be answered only when that ends, and gRPC brings its own deadline.
    let limit = if has_body { std::time::Duration::MAX } else { errand.core.proxy.settings.response_timeout };
    let mut request = head.clone().map(|()| body.map(BodyExt::boxed).unwrap_or_default());
    loop {
        let Connection { mut sender, capability } = connections.find(errand).await?;
        let sent_at = Instant::now();
        let mut failure =
            match timeout(limit, sender.try_send_request(request)).await.map_err(|_| Refusal::timed_out())? {
                Ok(response) => {
                    let (at, (mut head, body)) = (Instant::now(), response.into_parts());
                    HOT.first_byte.observe(at - sent_at);
                    rewrite::response(&mut head, false, capability.claims().execution.generation.into())?;
                    head.version = Default::default();
                    let mut body = Inflow::new(body, WINDOW, None);
                    body.iter_mut()
                        .try_for_each(|body| body.charge_to(errand.journey.entry.sandbox.account()))
                        .map_err(|_| Refusal::outcome_unknown())?;
                    let source = body.map_or(Source::Whole(Bytes::new()), Source::Relayed);
                    return Ok(Answered { response: Response::from_parts(head, source), at });
                }
                Err(failure) => failure,
            };
        let tries = &mut errand.journey.tries;
        request = match failure.take_message() {
            Some(unsent) if tries.may_reconnect() => unsent,
            Some(_) => return Err(Refusal::closed_early()),
            None if accept::breach(failure.error()).is_some() => {
                return Err(Refusal::bad_response("the app does not speak HTTP/2 without TLS"));
            }
            None if tries.may_replay(Sent::Request { method: head.method().as_str(), has_body }) => {
                head.clone().map(|()| Upload::default())
            }
            None => return Err(Refusal::outcome_unknown()),
        };
        errand.set_out_again();
    }
}
