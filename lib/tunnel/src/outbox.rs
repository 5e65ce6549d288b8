//! The frames that wait to be written to a connection, in the order in which they were sent.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncWrite;

use crate::coalesce::Gathering;
use crate::frame::{HEADER, Kind};
use crate::{BULK, CHUNK};

/// Data waits for its turn, but other frames cannot. This is room for a call on every tunnel at once.
const MOST_UNSENT: usize = 8 << 20;

#[derive(Debug, Default)]
pub struct Outbox {
    sealed: VecDeque<Bytes>,
    /// Behind the sealed pieces. Small frames are copied together here.
    tail: BytesMut,
    len: usize,
    gathering: Gathering,
    /// The connection's task.
    writer: Option<Waker>,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_overfull(&self) -> bool {
        self.len > MOST_UNSENT
    }

    pub fn push(&mut self, kind: Kind, number: u64, payload: &[u8]) {
        self.begin(kind, number, payload.len());
        self.tail.extend_from_slice(payload);
    }

    /// With the first `count` of `bytes`, which are copied only if they are few.
    pub fn push_data(&mut self, number: u64, bytes: &mut impl Buf, count: usize) {
        if count < BULK {
            self.push(Kind::Data, number, &bytes.chunk()[..count]);
            bytes.advance(count);
        } else {
            self.begin(Kind::Data, number, count);
            self.sealed.extend([self.tail.split().freeze(), bytes.copy_to_bytes(count)]);
        }
    }

    fn begin(&mut self, kind: Kind, number: u64, length: usize) {
        self.tail.extend_from_slice(&kind.header(number, length));
        self.len += HEADER + length;
        if self.gathering.add() || self.is_overfull() {
            self.wake_writer();
        }
    }

    pub fn wake_writer(&self) {
        self.writer.iter().for_each(Waker::wake_by_ref);
    }

    /// Ready when nothing is left. Only one task may call it.
    pub fn poll_write(&mut self, cx: &mut Context<'_>, io: Pin<&mut impl AsyncWrite>) -> Poll<io::Result<()>> {
        self.writer.get_or_insert_with(|| cx.waker().clone());
        if ready!(self.gathering.poll_due(cx, self.len)) { self.poll_write_now(cx, io) } else { Poll::Ready(Ok(())) }
    }

    pub fn poll_write_now(&mut self, cx: &mut Context<'_>, mut io: Pin<&mut impl AsyncWrite>) -> Poll<io::Result<()>> {
        while self.len > 0 {
            let mut slices = [IoSlice::new(&[]); 16];
            let pieces = self.sealed.iter().map(|piece| &piece[..]).chain([&self.tail[..]]);
            let count = slices.iter_mut().zip(pieces).map(|(slice, piece)| *slice = IoSlice::new(piece)).count();
            match ready!(io.as_mut().poll_write_vectored(cx, &slices[..count]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.advance(written),
            }
        }
        ready!(io.poll_flush(cx))?;
        self.gathering = Gathering::default();
        Poll::Ready(Ok(()))
    }

    fn advance(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(piece) = self.sealed.pop_front_if(|piece| piece.len() <= count) {
            count -= piece.len();
        }
        match self.sealed.front_mut() {
            Some(piece) => piece.advance(count),
            None if count < self.tail.len() => self.tail.advance(count),
            // What a burst took is given back.
            None if self.tail.capacity() > 2 * CHUNK => self.tail = BytesMut::new(),
            None => self.tail.clear(),
        }
    }
}
