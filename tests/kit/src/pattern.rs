//! An endless run of bytes in which a lost, repeated or changed byte shows.

use std::sync::LazyLock;

use bytes::Bytes;

/// A prime, so that no buffer or window is a multiple of it.
const PERIOD: usize = 1_000_003;
pub const LARGEST_PIECE: usize = 64 * 1024;

static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 56) as u8
    };
    let period: Vec<_> = (0..PERIOD).map(|_| next()).collect();
    [&period[..], &period[..LARGEST_PIECE]].concat()
});

/// A position in the run.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Pattern(pub u64);

impl Pattern {
    /// Up to [`LARGEST_PIECE`] bytes.
    pub fn take(&mut self, count: usize) -> Bytes {
        let piece = &BYTES[(self.0 % PERIOD as u64) as usize..][..count.min(LARGEST_PIECE)];
        self.0 += piece.len() as u64;
        Bytes::from_static(piece)
    }

    /// The pieces of the first `total` bytes.
    pub fn pieces(total: u64) -> impl Iterator<Item = Bytes> + Send + Sync {
        let mut pattern = Self::default();
        std::iter::from_fn(move || (pattern.0 < total).then(|| pattern.take((total - pattern.0).min(1 << 20) as usize)))
    }

    pub fn check(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        for piece in bytes.chunks(LARGEST_PIECE) {
            let at = self.0;
            anyhow::ensure!(self.take(piece.len()) == piece, "the bytes from {at} are wrong");
        }
        Ok(())
    }
}
