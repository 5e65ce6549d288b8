//! The connection that tunnels share: proxy to netgtw, and netgtw's link to a guest. Its task moves the frames.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncWrite};

use crate::coalesce::{TURN_BYTES, come_back_after_other_sockets};
use crate::frame::{Decoder, Frame, Kind};
use crate::open::{Caller, Incoming};
pub use crate::pulse::Pings;
use crate::pulse::Pulse;
use crate::wire::{Lost, Shared, Table, Wire};
use crate::{Broken, MAX_TUNNELS, VERSION};

/// A small frame costs nearly as much as a large one, so each counts for this much more of a turn.
const FRAME_COST: usize = 256;

/// The end that opens tunnels. Nothing moves unless the future runs, and dropping it ends every tunnel.
pub fn connect<T>(io: T, pings: Pings) -> (Caller, impl Future<Output = Result<(), Broken>>)
where
    T: AsyncBufRead + AsyncWrite + Unpin,
{
    let mut connection = Connection::new(io, pings, 0);
    (Caller::new(connection.table.clone()), poll_fn(move |cx| connection.poll(cx)))
}

/// The end that is asked for tunnels. Runs until the connection ends.
pub async fn serve<T>(io: T, pings: Pings, mut accept: impl FnMut(Incoming)) -> Result<(), Broken>
where
    T: AsyncBufRead + AsyncWrite + Unpin,
{
    let mut connection = Connection::new(io, pings, 2 * MAX_TUNNELS);
    poll_fn(|cx| {
        let ended = connection.poll(cx);
        for (number, message) in connection.reader.calls.drain(..) {
            accept(Incoming::new(Wire::admitted(&connection.table, number), message));
        }
        ended
    })
    .await
}

struct Connection<T> {
    io: T,
    table: Shared,
    reader: Reader,
}

struct Reader {
    decoder: Decoder,
    /// The peer's, once it has said.
    version: Option<u64>,
    pulse: Pulse,
    /// How many tunnels the peer may have open. A guest may have none.
    most_called: usize,
    /// Handed out when the table is no longer locked.
    calls: Vec<(u64, Vec<u8>)>,
}

impl<T: AsyncBufRead + AsyncWrite + Unpin> Connection<T> {
    fn new(io: T, pings: Pings, most_called: usize) -> Self {
        let (table, decoder, version, calls): (Shared, _, _, _) = Default::default();
        table.lock().outbox.push(Kind::Hello, VERSION.into(), &[]);
        Self { io, table, reader: Reader { decoder, version, pulse: Pulse::new(pings), most_called, calls } }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        let (mut io, table) = (Pin::new(&mut self.io), &mut *self.table.lock());
        let read = self.reader.poll(cx, io.as_mut(), table);
        if let Poll::Ready(Err(Broken::Version)) = read {
            // So that the peer can name the cause too.
            _ = table.outbox.poll_write_now(cx, io);
            table.end(Lost::Version);
            return read;
        }
        if read.is_pending() {
            self.reader.pulse.poll(cx, &mut table.outbox)?;
            if table.outbox.poll_write(cx, io)?.is_pending() && table.outbox.is_overfull() {
                return Poll::Ready(Err(Broken::Silent));
            }
            table.give_turns();
        }
        read
    }
}

impl<T> Drop for Connection<T> {
    fn drop(&mut self) {
        self.table.lock().end(Lost::Connection);
    }
}

impl Reader {
    /// Ready at the end of the connection.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut io: Pin<&mut impl AsyncBufRead>,
        table: &mut Table,
    ) -> Poll<Result<(), Broken>> {
        let mut spent = 0;
        while spent < TURN_BYTES {
            let arrived = ready!(io.as_mut().poll_fill_buf(cx))?;
            if arrived.is_empty() {
                return Poll::Ready(Ok(()));
            }
            let mut rest = arrived;
            while spent < TURN_BYTES
                && let Some(frame) = self.decoder.next(&mut rest)?
            {
                spent += FRAME_COST;
                self.take(frame, table)?;
            }
            let taken = arrived.len() - rest.len();
            io.as_mut().consume(taken);
            spent += taken;
        }
        come_back_after_other_sockets(cx);
        Poll::Pending
    }

    fn take(&mut self, frame: Frame, table: &mut Table) -> Result<(), Broken> {
        let Frame { kind, number, .. } = frame;
        match (self.version, kind) {
            (None, Some(Kind::Hello)) if number == u64::from(VERSION) => self.version = Some(number),
            (None, Some(Kind::Hello)) => return Err(Broken::Version),
            (None, _) | (_, Some(Kind::Hello)) => return Err(Broken::Garbled),
            (_, Some(Kind::Ping)) => self.pulse.pinged(number),
            (_, Some(Kind::Pong)) => self.pulse.answered(number),
            (_, Some(Kind::Call)) if self.most_called == 0 => return Err(Broken::Garbled),
            (_, Some(Kind::Call)) if table.tunnels() >= self.most_called => table.outbox.push(Kind::Reset, number, &[]),
            (_, Some(Kind::Call)) => {
                table.admit(number)?;
                self.calls.push((number, frame.payload));
            }
            _ => table.receive(frame)?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
