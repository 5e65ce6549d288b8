//! What travels on a connection. A frame is its kind in one byte, its payload's length in three, a number in eight, and
//! the payload. All are big-endian.

use crate::{Broken, CHUNK};

pub const HEADER: usize = 12;

/// In the order of their codes. A frame's number is its tunnel's, unless its kind says otherwise.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The first from each end. Its number is the version.
    Hello,
    /// JSON. It opens a tunnel, whose number is higher than any before it.
    Call,
    /// JSON, or nothing if the call was not understood.
    Answer,
    Data,
    /// How many more bytes of data may be sent, in four bytes.
    Credit,
    /// An [`crate::Ending`], in one byte.
    End,
    /// Its sender has let go of the tunnel.
    Reset,
    /// Its number is random, so that only a peer which reads can give it back.
    Ping,
    Pong,
}

impl Kind {
    pub fn header(self, number: u64, length: usize) -> [u8; HEADER] {
        let mut header = [0; HEADER];
        header[..4].copy_from_slice(&(u32::from(self as u8) << 24 | length as u32).to_be_bytes());
        header[4..].copy_from_slice(&number.to_be_bytes());
        header
    }

    pub fn frame(self, number: u64, payload: &[u8]) -> Vec<u8> {
        [&self.header(number, payload.len()), payload].concat()
    }

    fn of(byte: u8) -> Option<Self> {
        use Kind::*;
        [Hello, Call, Answer, Data, Credit, End, Reset, Ping, Pong].get(usize::from(byte)).copied()
    }
}

#[derive(Debug, PartialEq)]
pub struct Frame {
    /// `None` if it is one that a later release has added.
    pub kind: Option<Kind>,
    pub number: u64,
    /// A buffer of its own, so that a frame which waits holds no more memory than it is charged for.
    pub payload: Vec<u8>,
}

#[derive(Default)]
pub struct Decoder {
    header: [u8; HEADER],
    filled: usize,
    payload: Vec<u8>,
}

impl Decoder {
    /// Takes from `bytes` as far as the end of the next frame, or else all of them.
    pub fn next(&mut self, bytes: &mut &[u8]) -> Result<Option<Frame>, Broken> {
        let piece = up_to(bytes, HEADER - self.filled);
        self.header[self.filled..][..piece.len()].copy_from_slice(piece);
        self.filled += piece.len();
        if self.filled < HEADER {
            return Ok(None);
        }
        let [kind, high, middle, low, number @ ..] = self.header;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if length > CHUNK {
            return Err(Broken::Garbled);
        }
        let missing = length - self.payload.len();
        self.payload.reserve_exact(missing);
        self.payload.extend_from_slice(up_to(bytes, missing));
        if self.payload.len() < length {
            return Ok(None);
        }
        self.filled = 0;
        let payload = std::mem::take(&mut self.payload);
        Ok(Some(Frame { kind: Kind::of(kind), number: u64::from_be_bytes(number), payload }))
    }
}

fn up_to<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    bytes.split_off(..most.min(bytes.len())).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn frames_are_the_same_however_their_bytes_are_cut_up(
            sent in prop::collection::vec((0..9u8, any::<u64>(), prop::collection::vec(any::<u8>(), 0..40)), 0..8),
            cut in 1..64usize,
        ) {
            let frame = |(kind, number, payload)| Frame { kind: Kind::of(kind), number, payload };
            let sent: Vec<_> = sent.into_iter().map(frame).collect();
            let bytes: Vec<_> = sent.iter().flat_map(|it| it.kind.unwrap().frame(it.number, &it.payload)).collect();
            let (mut decoder, mut read) = (Decoder::default(), Vec::new());
            for mut piece in bytes.chunks(cut) {
                read.extend(std::iter::from_fn(|| decoder.next(&mut piece).unwrap()));
            }
            prop_assert_eq!(read, sent);
        }
    }
}
