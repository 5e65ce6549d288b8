//! Joins two tunnels, as the gateway does. It reads nothing of what it carries.

use std::task::{Context, Poll};

use crate::{Broken, Credit, Ending, Stream};

#[derive(Debug)]
pub struct Relay {
    proxy: Stream,
    guest: Stream,
    draining: bool,
}

impl Relay {
    pub fn new(proxy: Stream, guest: Stream) -> Self {
        Self { proxy, guest, draining: false }
    }

    /// From here on no more bytes are let into flight, and the ends may park.
    pub fn drain(&mut self) {
        self.draining = true;
        self.proxy.set_credit(Credit::Withheld);
        self.guest.set_credit(Credit::Withheld);
    }

    /// Ready when both halves have ended on both sides. Dropping it before then resets both tunnels.
    pub fn poll(&mut self, cx: &Context<'_>) -> Poll<Result<(), Broken>> {
        self.proxy.pump(cx)?;
        self.guest.pump(cx)?;
        // A guest that parks unasked would make the proxy hold its client for nothing.
        if !self.draining && self.guest.peer_end() == Some(Ending::Park) {
            return Poll::Ready(Err(Broken::Garbled));
        }
        forward(&mut self.proxy, &mut self.guest, cx);
        forward(&mut self.guest, &mut self.proxy, cx);
        if self.proxy.has_tunnel() || self.guest.has_tunnel() { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    /// Bytes sent to the guest and bytes taken from it.
    pub fn counts(&self) -> (u64, u64) {
        self.guest.counts()
    }
}

fn forward(from: &mut Stream, to: &mut Stream, cx: &Context<'_>) {
    if let (Poll::Ready(()), Some(ending)) = (from.poll_pass_to(cx, to), from.peer_end()) {
        to.end(ending);
    }
}
