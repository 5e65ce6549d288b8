//! Accepts clients' connections, and serves HTTP/1.1 or HTTP/2 on each.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use hatchway_node::crowd::Place;
use hatchway_node::listen;
use hatchway_tunnel::alarm::Alarm;
use hatchway_tunnel::coalesce::Coalesced;
use hatchway_tunnel::read_ahead::ReadAhead;
use hatchway_tunnel::socket::Socket;
use hatchway_tunnel::{CHUNK, WINDOW};
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::body::ResponseBody;
use crate::client_io::{ClientIo, Transport, linger};
use crate::visit::Visit;
use crate::{Core, balancer, dispatch};

/// The most of one request's body that can be waiting, on HTTP/2.
pub const STREAM_WINDOW: usize = 4 * WINDOW;
/// The same for all those on one connection.
pub const CONNECTION_WINDOW: u32 = 16 << 20;
/// Requests on one HTTP/2 connection that are reset before they have been looked at.
const MOST_RAPID_RESETS: usize = 128;
const GOODBYE_LIMIT: Duration = Duration::from_secs(5);

pub async fn serve(core: Arc<Core>, listener: TcpListener, tls: Option<TlsAcceptor>) {
    while let Some((tcp, client)) = core.proxy.closed.run_until_cancelled(listen::accept(&listener)).await {
        core.proxy.crowd.spawn(|place| connection(core.clone(), place, tcp, client.ip(), tls.clone()));
        // All cores share the listener, and this lets a less busy one take the next.
        tokio::task::yield_now().await;
    }
}

async fn connection(core: Arc<Core>, place: Place, mut tcp: TcpStream, mut client: IpAddr, tls: Option<TlsAcceptor>) {
    let settings = &core.proxy.settings;
    if settings.proxy_protocol && settings.is_load_balancer(client) {
        let Ok(Some(behind)) = Box::pin(timeout(settings.head_timeout, balancer::client(&mut tcp, client))).await
        else {
            return;
        };
        client = behind;
    }
    let (Ok(socket), limit) = (Socket::tcp(tcp), settings.head_timeout) else { return };
    let visit = Visit::new(core, place, client, tls.is_none());
    visit.conduct.arrive().await;
    let Some(tls) = tls else { return serve_http1(Transport::Left(socket), visit).await };
    let Ok(Ok(stream)) =
        Box::pin(timeout(limit, tls.accept(ReadAhead::new(socket)).map(|tls| tls.map(Box::new)))).await
    else {
        return;
    };
    if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
        Box::pin(serve_http2(Transport::Right(stream), visit)).await;
    } else {
        serve_http1(Transport::Right(stream), visit).await;
    }
}

fn service(
    visit: Arc<Visit>,
) -> impl Service<Request<Incoming>, Response = Response<ResponseBody>, Error = Infallible, Future: Send + 'static> + Unpin
{
    service_fn(move |request| dispatch::respond(request, &visit).map(Ok))
}

async fn serve_http1(transport: Transport, visit: Arc<Visit>) {
    let settings = &visit.core.proxy.settings;
    let max_head = settings.max_head as usize;
    let mut http = http1::Builder::new();
    http.max_header_size(max_head).max_buf_size(max_head.max(CHUNK) + 4096).header_read_timeout(None);
    let io = TokioIo::new(ClientIo::new(transport, visit.clone(), true));
    let mut connection = http.serve_connection(io, service(visit.clone())).with_upgrades();

    // hyper's own timeout cannot tell a slow head from an idle connection, and sets a timer for every request.
    let (mut idle, mut head) = (Alarm::at(Instant::now() + settings.keep_alive), None);
    let mut rested = visit.place.at_rest();
    let ended = poll_fn(|cx| {
        if let Poll::Ready(ended) = connection.poll_unpin(cx) {
            return Poll::Ready(Some(ended));
        }
        let head_of = visit.place.at_rest().filter(|_| visit.in_head.load(Relaxed));
        head.take_if(|(request, _)| Some(*request) != head_of);
        let late = head_of.is_some_and(|request| {
            head.get_or_insert_with(|| (request, Box::pin(sleep(settings.head_timeout)))).1.poll_unpin(cx).is_ready()
        });
        if late || is_idle(&visit, &mut idle, &mut rested, cx) { Poll::Ready(None) } else { Poll::Pending }
    })
    .await;

    // Absent after an upgrade. If a response was cut short, the socket is dropped as it is, which resets it.
    let Some(parts) = connection.into_parts() else { return };
    let mut io = parts.io.into_inner();
    match ended {
        Some(Err(error)) if !error.is_parse() => return,
        None if !parts.read_buf.is_empty() => {
            io.refuse(StatusCode::BAD_REQUEST, "the request's head did not arrive in time")
        }
        _ => {}
    }
    let goodbye = async {
        if io.shutdown().await.is_ok() {
            linger(io).await;
        }
    };
    _ = Box::pin(timeout(GOODBYE_LIMIT, goodbye)).await;
}

async fn serve_http2(transport: Transport, visit: Arc<Visit>) {
    let settings = &visit.core.proxy.settings;
    let mut http = http2::Builder::new(TokioExecutor::new());
    http.max_concurrent_streams(settings.max_streams)
        .max_pending_accept_reset_streams(MOST_RAPID_RESETS)
        // Above the limit, so that `dispatch` can say why it refuses. h2's own answer is a bare status.
        .max_header_list_size(2 * settings.max_head)
        .max_frame_size(CHUNK as u32)
        .initial_stream_window_size(STREAM_WINDOW as u32)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buf_size(2 * CHUNK);
    let io = Coalesced::new(ClientIo::new(transport, visit.clone(), false));
    let mut connection = pin!(http.serve_connection(TokioIo::new(io.clone()), service(visit.clone())));

    let mut is_told = false;
    // The first request must come as promptly as on HTTP/1.1.
    let (mut idle, mut rested, mut leaving) =
        (Alarm::at(Instant::now() + settings.head_timeout), visit.place.at_rest(), false);
    let ended = poll_fn(|cx| {
        if is_idle(&visit, &mut idle, &mut rested, cx) {
            if std::mem::replace(&mut leaving, true) {
                return Poll::Ready(Ok(()));
            }
            connection.as_mut().graceful_shutdown();
            idle.reset(Instant::now() + GOODBYE_LIMIT);
            cx.waker().wake_by_ref();
        }
        if visit.core.proxy.leaving.load(Relaxed) && !std::mem::replace(&mut is_told, true) {
            connection.as_mut().graceful_shutdown();
        }
        let ended = connection.as_mut().poll(cx);
        if io.poll_send(cx).is_err() { Poll::Ready(Ok(())) } else { ended }
    })
    .await;
    if let Some(error) = ended.as_ref().err().and_then(breach) {
        visit.conduct.strike();
        hatchway_node::metrics::limit_reached("http2_frames");
        hatchway_node::limited!(info, %error, "ended a connection");
        linger(io).await;
    }
}

/// What the peer did, if that is why h2 ended a connection.
pub fn breach(error: &hyper::Error) -> Option<&h2::Error> {
    let cause = std::error::Error::source(error)?.downcast_ref::<h2::Error>();
    cause.filter(|cause| cause.is_library() && cause.is_go_away())
}

/// Whether the timer has struck with no request made since it was set, when the connection had made `rested`.
fn is_idle(visit: &Visit, timer: &mut Alarm, rested: &mut Option<u64>, cx: &mut Context<'_>) -> bool {
    while timer.has_struck(cx) {
        let now = visit.place.at_rest();
        if now.is_some() && *rested == now {
            return true;
        }
        *rested = now;
        timer.reset(Instant::now() + visit.core.proxy.settings.keep_alive.max(Duration::from_secs(1)));
    }
    false
}
