//! A process's recent output. The process waits for readers that are reading, and passes over one that has stopped.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hatchway_api::guest::process::End;
use hatchway_tunnel::CHUNK;
use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::Notify;
use tokio::time::timeout;

const KEPT: usize = 4 << 20;
/// How far the process may run ahead of a reader. The rest of the ring holds what may still be on its way to one.
const AHEAD: usize = KEPT / 2;
/// What a chunk costs beside its bytes.
const CHUNK_COST: usize = 64;
/// Waits are counted in these, so that time in which the sandbox was frozen does not count.
const TICK: Duration = Duration::from_millis(100);
/// A reader may stop for 2 s, or for 30 s while the sandbox has no link that could carry anything to it.
const PATIENCE: u32 = 300;
const LINKED_TICK: u32 = 15;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Channel {
    Stdout,
    Stderr,
    Pty,
}

#[derive(Default)]
pub struct Output {
    ring: Mutex<Ring>,
    grown: Notify,
    taken: Notify,
}

#[derive(Default)]
struct Ring {
    chunks: VecDeque<Chunk>,
    length: u64,
    end: Option<End>,
    cursors: Slab<Cursor>,
}

struct Chunk {
    offset: u64,
    channel: Channel,
    bytes: Vec<u8>,
}

struct Cursor {
    offset: u64,
    /// `None` for a reader that is waited for without limit.
    patience: Option<u32>,
}

impl Ring {
    fn index_of(&self, offset: u64) -> usize {
        self.chunks.partition_point(|chunk| chunk.offset + chunk.bytes.len() as u64 <= offset)
    }

    fn cost_from(&self, offset: u64) -> usize {
        (self.length - offset) as usize + CHUNK_COST * (self.chunks.len() - self.index_of(offset))
    }

    fn laggards(&self) -> Vec<usize> {
        let lags = |cursor: &Cursor| cursor.patience != Some(0) && self.cost_from(cursor.offset) >= AHEAD;
        self.cursors.iter().filter(|(_, cursor)| lags(cursor)).map(|(key, _)| key).collect()
    }
}

impl Output {
    /// Resolves when more may be pushed.
    pub async fn room(&self, is_linked: impl Fn() -> bool) {
        loop {
            let taken = self.taken.notified();
            if self.ring.lock().laggards().is_empty() {
                return;
            }
            if timeout(TICK, taken).await.is_err() {
                let (mut ring, spent) = (self.ring.lock(), if is_linked() { LINKED_TICK } else { 1 });
                for key in ring.laggards() {
                    ring.cursors[key].patience.iter_mut().for_each(|left| *left = left.saturating_sub(spent));
                }
            }
        }
    }

    pub fn push(&self, channel: Channel, bytes: Vec<u8>) {
        let mut ring = self.ring.lock();
        let offset = ring.length;
        ring.length += bytes.len() as u64;
        match ring.chunks.back_mut().filter(|last| last.channel == channel && last.bytes.len() + bytes.len() <= CHUNK) {
            Some(last) => last.bytes.extend(bytes),
            None => ring.chunks.push_back(Chunk { offset, channel, bytes }),
        }
        while ring.chunks.front().is_some_and(|first| ring.cost_from(first.offset) > KEPT) {
            ring.chunks.pop_front();
        }
        self.grown.notify_waiters();
    }

    pub fn finish(&self, end: End) {
        self.ring.lock().end = Some(end);
        self.grown.notify_waiters();
    }

    pub fn has_ended(&self) -> bool {
        self.ring.lock().end.is_some()
    }

    /// From `offset`, or from the next byte if there are not so many yet.
    pub fn reader(self: &Arc<Self>, offset: u64, paced: bool) -> Reader {
        let mut ring = self.ring.lock();
        let cursor = Cursor { offset: offset.min(ring.length), patience: (!paced).then_some(PATIENCE) };
        Reader { output: self.clone(), key: ring.cursors.insert(cursor) }
    }
}

pub struct Reader {
    output: Arc<Output>,
    key: usize,
}

pub enum Piece {
    Bytes(Channel, Bytes),
    /// So many bytes are no longer kept.
    Skipped(u64),
    End(End),
}

impl Reader {
    pub fn offset(&self) -> u64 {
        self.output.ring.lock().cursors[self.key].offset
    }

    /// Safe to cancel.
    pub async fn next(&self) -> Piece {
        loop {
            let grown = self.output.grown.notified();
            if let Some(piece) = self.take() {
                self.output.taken.notify_waiters();
                return piece;
            }
            grown.await;
        }
    }

    fn take(&self) -> Option<Piece> {
        let ring = &mut *self.output.ring.lock();
        let offset = ring.cursors[self.key].offset;
        let Some(chunk) = ring.chunks.get(ring.index_of(offset)) else { return ring.end.clone().map(Piece::End) };
        let (piece, next) = match offset.checked_sub(chunk.offset) {
            Some(within) => {
                let bytes = Bytes::copy_from_slice(&chunk.bytes[within as usize..]);
                (Piece::Bytes(chunk.channel, bytes), chunk.offset + chunk.bytes.len() as u64)
            }
            None => (Piece::Skipped(chunk.offset - offset), chunk.offset),
        };
        let cursor = &mut ring.cursors[self.key];
        (cursor.offset, cursor.patience) = (next, cursor.patience.and(Some(PATIENCE)));
        Some(piece)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.output.ring.lock().cursors.remove(self.key);
        self.output.taken.notify_waiters();
    }
}
