//! Pingora asks for zlib-ng, whose build needs cmake. Hatchway compresses nothing, so plain zlib serves.
pub use libz_sys::*;
