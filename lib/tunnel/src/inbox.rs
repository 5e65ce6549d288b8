//! Bytes taken from a tunnel and not yet passed on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytes::{Buf, Bytes, BytesMut};

use crate::BULK;
use crate::memory::{Account, Charge, Overdrawn};

/// A smaller frame that does not wait behind another is not worth a charge of its own.
const CHARGED_FROM: usize = 2048;

/// Tiny frames would each cost more than their bytes, so small ones that have to wait are copied together.
#[derive(Debug, Default)]
pub struct Inbox {
    front: Bytes,
    behind: VecDeque<Bytes>,
    small: BytesMut,
    small_charge: Option<Charge>,
    len: usize,
}

impl Inbox {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, mut frame: Bytes, account: Option<&Arc<Account>>) -> Result<(), Overdrawn> {
        let length = frame.len();
        if !self.front.is_empty() && length < BULK {
            self.small.reserve(length);
            match (&mut self.small_charge, account) {
                (Some(charge), _) => charge.set(self.small.capacity())?,
                (none, Some(account)) => *none = Some(account.charge(self.small.capacity())?),
                (None, None) => {}
            }
            self.small.extend_from_slice(&frame);
        } else {
            if let Some(account) = account.filter(|_| length >= CHARGED_FROM) {
                frame = account.charge(length)?.on(frame);
            }
            if self.front.is_empty() {
                self.front = frame;
            } else {
                self.seal();
                self.behind.push_back(frame);
            }
        }
        self.len += length;
        Ok(())
    }

    /// Empty only if the inbox is.
    pub fn front(&self) -> &[u8] {
        &self.front
    }

    /// From [`Inbox::front`] on.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let behind = self.behind.iter().map(|frame| &frame[..]);
        [&self.front[..]].into_iter().chain(behind).chain([&self.small[..]]).filter(|piece| !piece.is_empty())
    }

    /// Takes the first `count` bytes of [`Inbox::front`].
    pub fn take(&mut self, count: usize) -> Bytes {
        self.len -= count;
        if count < self.front.remaining() {
            return self.front.split_to(count);
        }
        if self.behind.is_empty() {
            self.seal();
        }
        std::mem::replace(&mut self.front, self.behind.pop_front().unwrap_or_default())
    }

    /// Gives `pass` one piece after another to take from, for as long as it takes all. Ready when none is left.
    pub fn poll_pass(&mut self, mut pass: impl FnMut(&mut Bytes) -> Poll<()>) -> Poll<()> {
        while !self.front.is_empty() {
            self.len -= self.front.len();
            let passed = pass(&mut self.front);
            self.len += self.front.len();
            ready!(passed);
            self.take(0);
        }
        Poll::Ready(())
    }

    fn seal(&mut self) {
        if !self.small.is_empty() {
            let sealed = std::mem::take(&mut self.small).freeze();
            self.behind.push_back(self.small_charge.take().into_iter().fold(sealed, |bytes, charge| charge.on(bytes)));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn bytes_leave_in_the_order_they_came(steps in prop::collection::vec((0..40_000usize, 0..40_000usize), 0..30)) {
            let (mut inbox, mut pushed, mut taken) = (Inbox::default(), Vec::new(), Vec::new());
            for (step, (push, take)) in steps.into_iter().enumerate() {
                pushed.resize(pushed.len() + push, step as u8);
                inbox.push(vec![step as u8; push].into(), None).unwrap();
                taken.extend(inbox.take(take.min(inbox.front().len())));
                prop_assert_eq!(inbox.len(), pushed.len() - taken.len());
            }
            while !inbox.front().is_empty() {
                taken.extend(inbox.take(inbox.front().len()));
            }
            prop_assert!(taken == pushed);
        }
    }
}
