//! A body that comes to the proxy through hyper, held to the limits on memory and on slowness.
//!
//! hyper does not say how much of it has arrived. While the body is waited for, none has. At any other time it is
//! *stalled*, and is charged for all that its sender was allowed to send.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use hatchway_tunnel::memory::{Account, Charge, Overdrawn};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::time::{Sleep, sleep, timeout};

use crate::refusal::Refusal;
use crate::visit::Visit;

/// What a client's body of a stated length must bring in each `--body-timeout`.
const LEAST_PROGRESS: usize = 1024;

pub struct Inflow {
    body: Incoming,
    window: usize,
    charge: Option<Charge>,
    is_stalled: bool,
    /// Absent if it is an app's.
    sender: Option<Arc<Visit>>,
    progress: usize,
    deadline: Option<Pin<Box<Sleep>>>,
}

/// Has no source, so that hyper cannot pass a reason such as `NO_ERROR` on.
#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("the body was cut short")]
pub enum Cut {
    Failed,
    Slow,
    Overdrawn(Overdrawn),
}

impl From<Cut> for Refusal {
    fn from(cut: Cut) -> Self {
        match cut {
            Cut::Failed => Self::bad_request("the request's body is malformed, or was cut short"),
            Cut::Slow => Self::bad_request("the request's body did not arrive in time (--body-timeout)"),
            Cut::Overdrawn(overdrawn) => overdrawn.into(),
        }
    }
}

impl Inflow {
    /// `window` is the most that hyper takes in ahead of its reader. `None` if there is no body.
    pub fn new(body: Incoming, window: usize, sender: Option<&Arc<Visit>>) -> Option<Box<Self>> {
        // An app's empty body may still have trailers.
        let is_empty = body.is_end_stream() || (sender.is_some() && body.size_hint().exact() == Some(0));
        (!is_empty).then(|| {
            let (charge, is_stalled, progress, deadline) = Default::default();
            let mut inflow = Self { body, window, charge, is_stalled, sender: sender.cloned(), progress, deadline };
            _ = inflow.stall(true);
            Box::new(inflow)
        })
    }

    pub fn charge_to(&mut self, account: &Arc<Account>) -> Result<(), Overdrawn> {
        self.charge = Some(account.charge(0)?);
        self.stall(self.is_stalled)
    }

    fn stall(&mut self, is_stalled: bool) -> Result<(), Overdrawn> {
        if let Some(sender) = self.sender.as_ref().filter(|_| self.is_stalled != is_stalled) {
            sender.unread.stall(is_stalled);
        }
        self.is_stalled = is_stalled;
        let left = self.body.size_hint().upper().unwrap_or(u64::MAX).min(self.window as u64) as usize;
        self.charge.as_mut().map_or(Ok(()), |charge| charge.set(if is_stalled { left } else { 0 }))
    }

    /// One of no stated length is a stream, and may be silent for as long as it likes.
    fn is_late(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(sender) = self.sender.as_ref().filter(|_| self.body.size_hint().exact().is_some()) else {
            return false;
        };
        let limit = sender.core.proxy.settings.body_timeout;
        self.deadline.get_or_insert_with(|| Box::pin(sleep(limit))).poll_unpin(cx).is_ready()
    }
}

impl Body for Inflow {
    type Data = Bytes;
    type Error = Cut;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Cut>>> {
        let polled = Pin::new(&mut self.body).poll_frame(cx).map_err(|_| Cut::Failed)?;
        if let Poll::Ready(Some(frame)) = &polled {
            let length = frame.data_ref().map_or(0, Bytes::len);
            self.sender.iter().for_each(|sender| sender.unread.taken(length));
            self.progress += length;
            if self.progress >= LEAST_PROGRESS {
                (self.progress, self.deadline) = (0, None);
            }
        }
        self.stall(matches!(polled, Poll::Ready(Some(_)))).map_err(Cut::Overdrawn)?;
        if polled.is_pending() && self.is_late(cx) {
            return Poll::Ready(Some(Err(Cut::Slow)));
        }
        polled.map(|frame| frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Inflow {
    fn drop(&mut self) {
        _ = self.stall(false);
    }
}

/// The whole of a small body. `None` if it is over `largest`, or does not arrive within `limit`.
pub async fn gather(body: Option<Box<Inflow>>, largest: usize, limit: Duration) -> Option<Bytes> {
    let Some(body) = body else { return Some(Bytes::new()) };
    Some(timeout(limit, Limited::new(body, largest).collect()).await.ok()?.ok()?.to_bytes())
}
