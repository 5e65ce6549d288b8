//! Wakes many long-lived tasks, and costs each of them one atomic load a poll.
//!
//! A tunnel is polled for every request, and must notice a revocation or a drain on each poll. tokio's `watch` takes
//! a lock that all cores share each time it is polled, so it serves everywhere but there.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Waker};

use parking_lot::Mutex;
use slab::Slab;

#[derive(Debug, Default)]
pub struct Signal {
    raised: AtomicU64,
    wakers: Mutex<Slab<Waker>>,
}

impl Signal {
    pub fn raise(&self) {
        self.raised.fetch_add(1, Ordering::Release);
        for (_, waker) in self.wakers.lock().iter() {
            waker.wake_by_ref();
        }
    }

    pub fn listen(self: &Arc<Self>) -> Listener {
        Listener { signal: self.clone(), seen: None, registered: None }
    }
}

#[derive(Debug)]
pub struct Listener {
    signal: Arc<Signal>,
    seen: Option<u64>,
    registered: Option<(usize, Waker)>,
}

impl Listener {
    /// Whether the signal was raised since the last call. True on the first, so that no earlier change is missed.
    pub fn raised(&mut self, cx: &Context<'_>) -> bool {
        if !self.registered.as_ref().is_some_and(|(_, waker)| waker.will_wake(cx.waker())) {
            self.unregister();
            let key = self.signal.wakers.lock().insert(cx.waker().clone());
            self.registered = Some((key, cx.waker().clone()));
        }
        let raised = self.signal.raised.load(Ordering::Acquire);
        self.seen.replace(raised) != Some(raised)
    }

    fn unregister(&mut self) {
        if let Some((key, _)) = self.registered.take() {
            self.signal.wakers.lock().remove(key);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.unregister();
    }
}
