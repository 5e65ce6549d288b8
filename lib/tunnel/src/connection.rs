//! The HTTP/2 connection that tunnels share: proxy to netgtw, and netgtw's link to a guest.

use std::future::{Future, pending, poll_fn};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use h2::{Ping, PingPong};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};

use crate::coalesce::Coalesced;
use crate::open::{Caller, Incoming};
use crate::{Broken, CHUNK, MAX_TUNNELS, WINDOW};

const PING_EVERY: Duration = Duration::from_secs(5);
const PONG_WITHIN: Duration = Duration::from_secs(10);

/// Both builders have these methods, but share no trait.
macro_rules! tuned {
    ($builder:expr) => {
        $builder
            .initial_window_size(WINDOW as u32)
            .initial_connection_window_size(i32::MAX as u32)
            .max_frame_size(CHUNK as u32)
            .max_send_buffer_size(WINDOW)
            .max_header_list_size(32 * 1024)
            // A retirement resets every tunnel at once, which h2 would take for an attack.
            .max_concurrent_reset_streams(2 * MAX_TUNNELS)
            .max_pending_accept_reset_streams(2 * MAX_TUNNELS)
            .max_local_error_reset_streams(None)
    };
}

/// The end that opens tunnels. Nothing moves unless the future runs, and dropping it ends every tunnel.
pub async fn connect<T>(io: T) -> Result<(Caller, impl Future<Output = Result<(), Broken>>), Broken>
where
    T: AsyncRead + AsyncWrite + Unpin,
{
    let io = Coalesced::new(io);
    let (sender, mut connection) = tuned!(h2::client::Builder::new()).enable_push(false).handshake(io.clone()).await?;
    let pings = connection.ping_pong();
    let frames = poll_fn(move |cx| {
        let ended = connection.poll_unpin(cx)?;
        io.poll_send(cx)?;
        ended.map(Ok)
    });
    Ok((Caller::new(sender), watch_over(frames, pings)))
}

/// Whether the serving end looks for a dead peer by itself. A guest cannot: it may be frozen for months.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pings {
    Send,
    OnlyAnswer,
}

/// The end that is asked for tunnels. Runs until the connection ends.
pub async fn serve<T>(io: T, pings: Pings, mut accept: impl FnMut(Incoming)) -> Result<(), Broken>
where
    T: AsyncRead + AsyncWrite + Unpin,
{
    let io = Coalesced::new(io);
    let mut builder = h2::server::Builder::new();
    let mut handshake = tuned!(builder).max_concurrent_streams(2 * MAX_TUNNELS as u32).handshake(io.clone());
    let handshake = poll_fn(|cx| {
        let shaken = handshake.poll_unpin(cx)?;
        io.poll_send(cx)?;
        shaken.map(Ok::<_, Broken>)
    });
    let mut connection = timeout(PONG_WITHIN, handshake).await.map_err(|_| Broken::Silent)??;
    let pings = connection.ping_pong().filter(|_| pings == Pings::Send);
    let frames = poll_fn(move |cx| {
        while let Poll::Ready(next) = connection.poll_accept(cx) {
            let Some((request, respond)) = next.transpose()? else { return Poll::Ready(Ok(())) };
            accept(Incoming::new(request, respond));
        }
        io.poll_send(cx)?;
        Poll::Pending
    });
    watch_over(frames, pings).await
}

async fn watch_over(frames: impl Future<Output = Result<(), Broken>>, pings: Option<PingPong>) -> Result<(), Broken> {
    let silence = async {
        let Some(mut pings) = pings else { return pending().await };
        loop {
            sleep(PING_EVERY).await;
            if !matches!(timeout(PONG_WITHIN, pings.ping(Ping::opaque())).await, Ok(Ok(_))) {
                return Broken::Silent;
            }
        }
    };
    let (frames, silence) = (pin!(frames), pin!(silence));
    tokio::select! {
        biased;
        ended = frames => ended,
        broken = silence => Err(broken),
    }
}
