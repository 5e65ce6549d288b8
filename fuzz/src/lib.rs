//! What must hold of each parser that Hatchway wrote, whatever its input. `make fuzz` searches for a breach with
//! libFuzzer, and `cargo test` tries a fixed series of changes to the same seeds.

mod archive;
mod keys;
mod link;
mod request;
mod response;

pub struct Target {
    pub name: &'static str,
    /// Panics on a breach. True if the parser took the input.
    pub check: fn(&[u8]) -> bool,
    /// Inputs that the parser takes.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 11] = [
    Target { name: "capability", check: keys::capability, seeds: keys::capabilities },
    Target { name: "bundle", check: keys::bundle, seeds: keys::bundles },
    Target { name: "host", check: request::host, seeds: request::heads },
    Target { name: "credential", check: request::credential, seeds: request::heads },
    Target { name: "opening", check: link::opening, seeds: link::openings },
    Target { name: "hello", check: link::hello, seeds: link::hellos },
    Target { name: "handshake", check: link::handshake, seeds: link::handshakes },
    Target { name: "frames", check: response::frames, seeds: response::websockets },
    Target { name: "response", check: response::response, seeds: response::responses },
    Target { name: "envelope", check: link::envelope, seeds: link::envelopes },
    Target { name: "archive", check: archive::archive, seeds: archive::archives },
];

/// If `json` is read as a `T`, that is written and read again as the same.
fn round_trips<T: serde::Serialize + serde::de::DeserializeOwned>(json: &[u8]) -> bool {
    let Ok(value) = serde_json::from_slice::<T>(json) else { return false };
    let written = serde_json::to_string(&value).unwrap();
    assert_eq!(serde_json::to_string(&serde_json::from_str::<T>(&written).unwrap()).unwrap(), written);
    true
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    use super::*;

    #[test]
    fn each_parser_takes_its_seeds_and_keeps_its_promises_when_they_are_changed() {
        for Target { name, check, seeds } in TARGETS {
            assert!(seeds().iter().all(|seed| check(seed)), "{name} refuses a seed");
            let byte = prop_oneof![any::<u8>(), select(&b"\r\n .,:;=&%-/\"09aF\0"[..])];
            let edit = (any::<Index>(), 0..4_usize, prop::collection::vec(byte, 0..3));
            let config =
                Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
            let inputs = (select(seeds()), prop::collection::vec(edit, 1..4));
            let outcome = TestRunner::new(config).run(&inputs, |(mut input, edits)| {
                for (place, removed, added) in edits {
                    let at = place.index(input.len() + 1);
                    input.splice(at..input.len().min(at + removed), added);
                }
                check(&input);
                Ok(())
            });
            outcome.unwrap_or_else(|breach| panic!("{name}: {breach}"));
        }
    }
}
