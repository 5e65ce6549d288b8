//! Between a blocking thread and a body. An end that goes away unfinished is an error at the other, never an end-of-file.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::pin::pin;

use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::mpsc;

const PIECE: usize = 256 * 1024;
const DEPTH: usize = 4;

/// No bytes are the end.
type Piece = io::Result<Bytes>;

fn cut_short() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the transfer was cut short")
}

/// Reads a body. The future feeds it, and ends when the body does or the reader has gone.
pub fn inlet(body: impl Stream<Item = io::Result<Bytes>>) -> (Inlet, impl Future<Output = ()>) {
    let (sender, pieces) = mpsc::channel(4 * DEPTH);
    let feeding = async move {
        let body = body.filter(|piece| std::future::ready(!piece.as_ref().is_ok_and(Bytes::is_empty)));
        let mut body = pin!(body.chain(stream::iter([Ok(Bytes::new())])));
        let forwarding = async {
            while let Some(piece) = body.next().await {
                let failed = piece.is_err();
                if sender.send(piece).await.is_err() || failed {
                    break;
                }
            }
        };
        tokio::select! { () = forwarding => {} () = sender.closed() => {} }
    };
    (Inlet { pieces, piece: Bytes::new(), ended: false }, feeding)
}

pub struct Inlet {
    pieces: mpsc::Receiver<Piece>,
    piece: Bytes,
    ended: bool,
}

impl BufRead for Inlet {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.piece.is_empty() && !self.ended {
            self.piece = self.pieces.blocking_recv().ok_or_else(cut_short)??;
            self.ended = self.piece.is_empty();
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, count: usize) {
        self.piece.advance(count);
    }
}

impl Read for Inlet {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buf)?;
        self.consume(count);
        Ok(count)
    }
}

/// Writes a body.
pub fn outlet() -> (Outlet, impl Stream<Item = io::Result<Bytes>> + Send + 'static) {
    let (pieces, receiver) = mpsc::channel::<Piece>(DEPTH);
    let body = stream::try_unfold(receiver, async |mut receiver| {
        let piece = receiver.recv().await.ok_or_else(cut_short)??;
        Ok((!piece.is_empty()).then_some((piece, receiver)))
    });
    (Outlet { pieces, piece: Vec::new() }, body)
}

pub struct Outlet {
    pieces: mpsc::Sender<Piece>,
    piece: Vec<u8>,
}

impl Outlet {
    /// Exactly `length` bytes, read straight into what is sent.
    pub fn copy(&mut self, file: &std::fs::File, mut length: u64) -> io::Result<()> {
        while length > 0 {
            let room = self.room()?;
            match file.take(length.min(room as u64)).read_to_end(&mut self.piece)? {
                0 => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it shrank while it was being read")),
                count => length -= count as u64,
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        self.send(Bytes::new())
    }

    fn room(&mut self) -> io::Result<usize> {
        if self.piece.len() >= PIECE {
            self.flush()?;
        }
        let room = PIECE - self.piece.len();
        self.piece.reserve_exact(room);
        Ok(room)
    }

    fn send(&self, piece: Bytes) -> io::Result<()> {
        self.pieces.blocking_send(Ok(piece)).map_err(|_| ErrorKind::BrokenPipe.into())
    }
}

impl Write for Outlet {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        let count = self.room()?.min(buf.len());
        self.piece.write(&buf[..count])
    }

    fn flush(&mut self) -> io::Result<()> {
        match std::mem::take(&mut self.piece) {
            piece if piece.is_empty() => Ok(()),
            piece => self.send(piece.into()),
        }
    }
}
