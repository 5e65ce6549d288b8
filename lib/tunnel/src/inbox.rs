//! Bytes taken from a tunnel and not yet passed on.

use std::collections::VecDeque;

use bytes::{Buf, Bytes, BytesMut};

use crate::BULK;

/// A frame shares the buffer that it was read into. Many small ones would each keep a whole buffer alive, so those
/// that have to wait are copied together.
#[derive(Debug, Default)]
pub struct Inbox {
    front: Bytes,
    behind: VecDeque<Bytes>,
    small: BytesMut,
    len: usize,
}

impl Inbox {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, frame: Bytes) {
        self.len += frame.len();
        if self.front.is_empty() {
            self.front = frame;
        } else if frame.len() < BULK {
            self.small.extend_from_slice(&frame);
        } else {
            self.seal();
            self.behind.push_back(frame);
        }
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

    fn seal(&mut self) {
        if !self.small.is_empty() {
            self.behind.push_back(std::mem::take(&mut self.small).freeze());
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
                inbox.push(vec![step as u8; push].into());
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
