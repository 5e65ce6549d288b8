//! Files and trees to and from a stream. The guest and the client both use it, and neither trusts the other.
//!
//! [`archive`] packs and unpacks a tree, [`replace`] writes one file whole or not at all, and [`channel`] joins that
//! blocking work to a body.

pub mod archive;
pub mod channel;
mod replace;

use std::io;
use std::path::Path;

pub use replace::{is_partial, replace};

/// Names the file in an error, and keeps the error's kind.
pub fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
