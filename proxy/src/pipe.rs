//! A stream that ends in the proxy itself, which speaks a protocol on it. It is parked and resumed as any other is.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use hatchway_tunnel::pipe::Pipe;
use hatchway_tunnel::splice::Splice;

use crate::Core;
use crate::body::OpenStream;
use crate::grants::Entry;
use crate::journey::Opened;
use crate::tether::{Tether, Use};

pub fn start(core: &Arc<Core>, user: Arc<Entry>, opened: Opened) -> Pipe {
    let (mut tether, mut stream) = Tether::new(core.clone(), user.sandbox.clone(), opened);
    tether.belong_to(&user);
    let (near, far) = Pipe::pair();
    let (mut splice, open) = (Splice::new(far), OpenStream::new(&user.sandbox));
    tokio::spawn(poll_fn(move |cx| {
        let _counted = &open;
        if tether.before(&mut stream, cx, Use::Streaming(&user)).is_err() {
            return Poll::Ready(());
        }
        let spliced = splice.poll(&mut stream, cx);
        tether.after(&mut stream, cx);
        spliced.map(drop)
    }));
    near
}
