//! The tunnels of one connection: what has arrived for each, what each may send, and whose turn it is.
//!
//! The connection's task and each tunnel's share one [`Table`]. They run on one thread, so its lock is not fought over.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::frame::{Frame, Kind};
use crate::inbox::Inbox;
use crate::outbox::Outbox;
use crate::{Broken, CHUNK, Ending, WINDOW};

/// With this much waiting to be written, tunnels take turns, so that a busy one delays another by no more.
const CROWDED: usize = WINDOW;

pub(crate) type Shared = Arc<Mutex<Table>>;

#[derive(Debug, Default)]
pub(crate) struct Table {
    pub outbox: Outbox,
    slots: HashMap<u64, Slot>,
    last_number: u64,
    /// The tunnels that wait for room in the outbox, and how much each has to send.
    queue: VecDeque<(u64, usize)>,
    /// Why the connection has ended, if it has.
    ended: Option<Lost>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Lost {
    Version,
    Connection,
}

#[derive(Debug, Default)]
struct Slot {
    stage: Stage,
    /// Until the caller has read it.
    answer: Vec<u8>,
    arrived: Inbox,
    /// How many bytes the peer has credit for.
    allowed: usize,
    /// How many this end has.
    room: usize,
    turn: Turn,
    own_end: Option<Ending>,
    peer_end: Option<Ending>,
    is_reset: bool,
    owner: Option<Waker>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Stage {
    /// By this end.
    #[default]
    Asked,
    BeingAnswered,
    Open,
}

#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Turn {
    #[default]
    None,
    AwaitsCredit,
    Queued,
    Given,
}

impl Table {
    pub fn tunnels(&self) -> usize {
        self.slots.len()
    }

    /// For a call that has arrived. The caller makes its [`Wire`].
    pub fn admit(&mut self, number: u64) -> Result<(), Broken> {
        if number <= std::mem::replace(&mut self.last_number, number) {
            return Err(Broken::Garbled);
        }
        self.slots.insert(number, Slot { stage: Stage::BeingAnswered, ..Slot::default() });
        Ok(())
    }

    /// A frame for one tunnel. If this end has let go of that, the frame has crossed the reset.
    pub fn receive(&mut self, Frame { kind, number, payload }: Frame) -> Result<(), Broken> {
        let (Some(kind), Some(slot)) = (kind, self.slots.get_mut(&number)) else { return Ok(()) };
        let is_sending = slot.stage == Stage::Open && slot.peer_end.is_none();
        match (kind, &payload[..]) {
            _ if slot.is_reset => return Ok(()),
            (Kind::Data, data) if is_sending && data.len() <= slot.allowed => {
                slot.allowed -= data.len();
                slot.arrived.push(payload.into(), None)?;
            }
            (Kind::Credit, &[a, b, c, d]) if slot.stage == Stage::Open => {
                slot.room = slot.room.saturating_add(u32::from_be_bytes([a, b, c, d]) as usize);
                if slot.turn != Turn::AwaitsCredit {
                    return Ok(());
                }
            }
            (Kind::Answer, _) if slot.stage == Stage::Asked => {
                slot.open();
                slot.answer = payload;
            }
            (Kind::End, &[code]) if is_sending => slot.peer_end = Some(Ending::of(code).ok_or(Broken::Garbled)?),
            (Kind::Reset, _) => slot.is_reset = true,
            _ => return Err(Broken::Garbled),
        }
        slot.wake();
        Ok(())
    }

    /// Wakes as many of the queued tunnels as the outbox has room for.
    pub fn give_turns(&mut self) {
        let mut room = CROWDED.saturating_sub(self.outbox.len());
        while let Some((number, wanted)) = self.queue.pop_front_if(|_| room > 0) {
            if let Some(slot) = self.slots.get_mut(&number) {
                (slot.turn, room) = (Turn::Given, room.saturating_sub(wanted));
                slot.wake();
            }
        }
        // They may have nothing to send after all, and the rest must not wait for that.
        if !self.queue.is_empty() && self.outbox.len() < CROWDED {
            self.outbox.wake_writer();
        }
    }

    /// Resets every tunnel. What has arrived can still be taken.
    pub fn end(&mut self, why: Lost) {
        self.ended.get_or_insert(why);
        self.outbox = Outbox::default();
        for slot in self.slots.values_mut() {
            slot.is_reset = true;
            slot.wake();
        }
    }

    fn why_reset(&self) -> Broken {
        match self.ended {
            Some(Lost::Version) => Broken::Version,
            Some(Lost::Connection) => Broken::Lost,
            None => Broken::Reset,
        }
    }
}

impl Slot {
    fn open(&mut self) {
        (self.stage, self.allowed, self.room) = (Stage::Open, WINDOW, WINDOW);
    }

    fn wake(&self) {
        self.owner.iter().for_each(Waker::wake_by_ref);
    }

    fn listen(&mut self, cx: &Context<'_>) {
        self.owner.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
    }

    fn send(&self, outbox: &mut Outbox, kind: Kind, number: u64, payload: &[u8]) {
        if !self.is_reset {
            outbox.push(kind, number, payload);
        }
    }
}

/// One end of one tunnel, for one task at a time. Dropped before both halves have ended, it resets the tunnel.
#[derive(Debug)]
pub struct Wire {
    table: Shared,
    number: u64,
}

/// How far the peer has got.
pub(crate) struct Heard {
    pub end: Option<Ending>,
    pub is_reset: bool,
}

impl Wire {
    pub(crate) fn admitted(table: &Shared, number: u64) -> Self {
        Self { table: table.clone(), number }
    }

    pub(crate) fn call(shared: &Shared, message: &[u8]) -> Result<Self, Broken> {
        let mut table = shared.lock();
        if table.ended.is_some() {
            return Err(table.why_reset());
        }
        let number = table.last_number + 1;
        table.last_number = number;
        table.slots.insert(number, Slot::default());
        table.outbox.push(Kind::Call, number, message);
        Ok(Self::admitted(shared, number))
    }

    pub(crate) fn poll_answer(&self, cx: &Context<'_>) -> Poll<Result<Vec<u8>, Broken>> {
        let mut table = self.table.lock();
        let slot = table.slots.get_mut(&self.number).expect(HAS_SLOT);
        slot.listen(cx);
        match (slot.stage, slot.is_reset) {
            (Stage::Open, _) => Poll::Ready(Ok(std::mem::take(&mut slot.answer))),
            (_, true) => Poll::Ready(Err(table.why_reset())),
            (_, false) => Poll::Pending,
        }
    }

    pub(crate) fn answer(&self, message: &[u8]) -> Result<(), Broken> {
        self.with(|slot, outbox| {
            slot.open();
            slot.send(outbox, Kind::Answer, self.number, message);
            if slot.is_reset { Err(Broken::Reset) } else { Ok(()) }
        })
    }

    /// Gives `take` all that has arrived, and has the task woken when there is more to hear.
    pub(crate) fn receive(
        &self,
        cx: &Context<'_>,
        mut take: impl FnMut(Bytes) -> Result<(), Broken>,
    ) -> Result<Heard, Broken> {
        self.with(|slot, _| {
            slot.listen(cx);
            while slot.arrived.len() > 0 {
                take(slot.arrived.take(slot.arrived.front().len()))?;
            }
            Ok(Heard { end: slot.peer_end, is_reset: slot.is_reset })
        })
    }

    /// Ready when all of `bytes` has gone. On a tunnel that has been reset, none goes.
    pub(crate) fn poll_send(&self, cx: &Context<'_>, bytes: &mut impl Buf) -> Poll<()> {
        let Table { outbox, slots, queue, .. } = &mut *self.table.lock();
        let slot = slots.get_mut(&self.number).expect(HAS_SLOT);
        while bytes.has_remaining() {
            let count = bytes.chunk().len().min(slot.room).min(CHUNK);
            slot.turn = match slot.turn {
                Turn::Queued => Turn::Queued,
                _ if count == 0 || slot.is_reset => Turn::AwaitsCredit,
                Turn::None | Turn::AwaitsCredit if outbox.len() >= CROWDED || !queue.is_empty() => {
                    queue.push_back((self.number, count));
                    Turn::Queued
                }
                _ => Turn::None,
            };
            if slot.turn != Turn::None {
                slot.listen(cx);
                return Poll::Pending;
            }
            slot.room -= count;
            outbox.push_data(self.number, bytes, count);
        }
        Poll::Ready(())
    }

    pub(crate) fn give_credit(&self, bytes: usize) {
        self.with(|slot, outbox| {
            slot.allowed += bytes;
            slot.send(outbox, Kind::Credit, self.number, &(bytes as u32).to_be_bytes());
        });
    }

    pub(crate) fn end(&self, ending: Ending) {
        self.with(|slot, outbox| {
            slot.own_end = Some(ending);
            slot.send(outbox, Kind::End, self.number, &[ending as u8]);
        });
    }

    fn with<T>(&self, step: impl FnOnce(&mut Slot, &mut Outbox) -> T) -> T {
        let Table { outbox, slots, .. } = &mut *self.table.lock();
        step(slots.get_mut(&self.number).expect(HAS_SLOT), outbox)
    }
}

const HAS_SLOT: &str = "only its wire takes a slot away";

impl Drop for Wire {
    fn drop(&mut self) {
        let Table { outbox, slots, .. } = &mut *self.table.lock();
        if let Some(slot) = slots.remove(&self.number).filter(|slot| slot.own_end.and(slot.peer_end).is_none()) {
            slot.send(outbox, Kind::Reset, self.number, &[]);
        }
    }
}
