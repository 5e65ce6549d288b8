//! An app's WebSocket, relayed as bytes.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use hatchway_tunnel::splice::{Splice, Spliced};
use hatchway_tunnel::{Ending, Stream};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use crate::body::OpenStream;
use crate::client_io::{ClientIo, linger};
use crate::exchange::close;
use crate::frames::{Scanned, Scanner};
use crate::grants::Entry;
use crate::tether::{Tether, Use};

const SERVICE_RESTART: u16 = 1012;
const POLICY_VIOLATION: u16 = 1008;
/// How long a client is given to take what arrived before its tunnel was lost.
const LAST_BYTES_LIMIT: Duration = Duration::from_secs(10);
/// A revoked stream ends within a second, whether or not its client reads.
const CLOSE_FRAME_LIMIT: Duration = Duration::from_millis(500);

/// `read_ahead` is what the app sent behind its 101.
pub async fn relay(mut tether: Tether, mut stream: Stream, user: Arc<Entry>, switched: OnUpgrade, read_ahead: Bytes) {
    tether.belong_to(&user);
    let Some((client, early)) = Box::pin(client(&mut tether, &mut stream, &user, switched)).await else {
        return Box::pin(close(&mut tether, &mut stream, Ending::Close)).await;
    };
    let _open = OpenStream::new(&user.sandbox);
    let mut splice =
        Splice::with_read_ahead(Scanned { socket: client, scanner: Scanner::default() }, early, read_ahead);
    let mut last_bytes = None;
    let close_code = poll_fn(|cx| {
        if tether.before(&mut stream, cx, Use::Streaming(&user)).is_err() {
            return Poll::Ready(Some(POLICY_VIOLATION));
        }
        let spliced = splice.poll(&mut stream, cx);
        tether.after(&mut stream, cx);
        if spliced.is_pending()
            && stream.peer_end() == Some(Ending::Abort)
            && last_bytes.get_or_insert_with(|| Box::pin(sleep(LAST_BYTES_LIMIT))).poll_unpin(cx).is_ready()
        {
            return Poll::Ready(None);
        }
        spliced.map(|spliced| (spliced == Spliced::CutShort).then_some(SERVICE_RESTART))
    })
    .await;
    drop((tether, stream));

    // In mid-frame there is no way to say it, and dropping the socket resets it.
    let Scanned { mut socket, scanner } = splice.into_socket();
    if let Some([high, low]) = close_code.filter(|_| scanner.at_boundary()).map(u16::to_be_bytes) {
        let closing = async {
            socket.write_all(&[0x88, 2, high, low]).await?;
            socket.shutdown().await
        };
        if let Ok(Ok(())) = Box::pin(timeout(CLOSE_FRAME_LIMIT, closing)).await {
            Box::pin(linger(socket)).await;
        }
    }
}

/// The client's socket, once the 101 has gone out on it, and what the client sent behind its request.
async fn client(
    tether: &mut Tether,
    stream: &mut Stream,
    user: &Arc<Entry>,
    switched: OnUpgrade,
) -> Option<(ClientIo, Bytes)> {
    let mut upgraded = pin!(async { switched.await.ok()?.downcast::<TokioIo<ClientIo>>().ok() });
    let parts = poll_fn(|cx| {
        if tether.before(stream, cx, Use::Streaming(user)).is_err() {
            return Poll::Ready(None);
        }
        tether.after(stream, cx);
        upgraded.as_mut().poll(cx)
    });
    let parts = parts.await?;
    Some((parts.io.into_inner().upgraded(), Bytes::copy_from_slice(&parts.read_buf)))
}
