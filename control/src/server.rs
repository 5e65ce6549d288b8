//! Serves the API over TLS. A client may show a certificate, and the internal routes demand one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::response::IntoResponse;
use hatchway_api::{Code, now};
use hatchway_node::crowd::{Crowd, Place};
use hatchway_node::identity::{self, Anonymous, LiveCertificate};
use hatchway_node::{listen, metrics};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use rustls::sign::CertifiedKey;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::failure::fail;
use crate::{Control, routes};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// For a request's head, and between the requests of an HTTP/1.1 connection.
const HEAD_LIMIT: Duration = Duration::from_secs(120);
const MOST_STRANGERS: usize = 4096;
/// Calls under way on one connection, whether or not their callers still wait. A proxy has one for each sandbox that
/// it holds requests for.
const MOST_CALLS: u32 = 16_384;
/// The same, where there is no certificate.
const MOST_CLIENTS_CALLS: u32 = 1024;
const LARGEST_HEAD: usize = 64 * 1024;

pub fn serve(control: Arc<Control>, listener: std::net::TcpListener) -> Result<impl Future<Output = ()>> {
    let listener = TcpListener::from_std(listener)?;
    let certificate = LiveCertificate::new(certify(&control)?);
    let roots = identity::roots(&control.authority.der)?;
    let mut tls = identity::server_config(roots, certificate.clone(), Anonymous::Allowed)?;
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let (acceptor, routes) = (TlsAcceptor::from(Arc::new(tls)), routes::router(control.clone()));

    let crowd = Crowd::new(control.settings.max_connections, usize::MAX, MOST_STRANGERS);
    let accepting = async move {
        loop {
            let (socket, _) = listen::accept(&listener).await;
            crowd.spawn(|place| connection(socket, place, acceptor.clone(), routes.clone()));
            tokio::task::yield_now().await;
        }
    };
    let renewing = async move {
        loop {
            sleep((control.settings.certificate_life / 4).min(Duration::from_secs(24 * 3600))).await;
            match certify(&control) {
                Ok(renewed) => certificate.replace(renewed),
                Err(error) => tracing::error!(error = format!("{error:#}"), "cannot renew control's certificate"),
            }
        }
    };
    Ok(async {
        tokio::join!(accepting, renewing);
    })
}

fn certify(control: &Control) -> Result<CertifiedKey> {
    let life = control.settings.certificate_life;
    let certified = control.authority.certify_control(&control.settings.host_names, life)?;
    metrics::set_certificate_expiry("internal", now() + life);
    Ok(certified)
}

async fn connection(socket: TcpStream, place: Place, acceptor: TlsAcceptor, routes: Router) {
    let Ok(Ok(stream)) = timeout(HANDSHAKE_LIMIT, acceptor.accept(socket)).await else { return };
    let peer = identity::peer_of(stream.get_ref().1);
    let most_calls = if peer.is_some() { MOST_CALLS } else { MOST_CLIENTS_CALLS };
    let (routes, place) = (TowerToHyperService::new(routes), Arc::new(place));
    if peer.is_some() {
        place.keep();
        _ = place.make_known();
    }
    let service = service_fn(move |mut request: http::Request<hyper::body::Incoming>| {
        if let Some(peer) = peer.clone() {
            request.extensions_mut().insert(peer);
        }
        let is_keyed = request.headers().contains_key(http::header::AUTHORIZATION);
        let call = (place.begin(Instant::now()) <= most_calls.into()).then(|| routes.call(request));
        let place = place.clone();
        // In a task of its own, so that a caller who hangs up cannot stop it between a commit and what must follow.
        tokio::spawn(async move {
            let answer = match call {
                Some(call) => call.await.unwrap_or_else(|never: Infallible| match never {}),
                None => fail(Code::OverLimit, "too many calls are under way on this connection").into_response(),
            };
            place.end();
            _ = (is_keyed && answer.status().is_success()).then(|| place.make_known());
            answer
        })
    });
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(HEAD_LIMIT).max_buf_size(LARGEST_HEAD);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(Duration::from_secs(30))
        .max_concurrent_streams(most_calls);
    _ = http.serve_connection(TokioIo::new(stream), service).await;
}
