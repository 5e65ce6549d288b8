//! Ready-made values, for the tests of this crate and of those above it.

use std::time::Duration;

use ed25519_dalek::SigningKey;

use crate::bundle::KeyState;
use crate::record::{DrainTimes, Endpoint, Record, RecordState};
use crate::route::{Placement, Route, State, Wake};
use crate::*;

fn parse<T: std::str::FromStr<Err = Invalid>>(text: &str) -> T {
    text.parse().expect("a valid example")
}

pub fn now() -> Time {
    Time::from_secs(1_800_000_000)
}

pub fn key(seed: u8) -> SigningKey {
    SigningKey::from_bytes(&[seed; 32])
}

pub fn bundle() -> Bundle {
    let keys = [(key(1).verifying_key(), KeyState::Signing), (key(2).verifying_key(), KeyState::Next)];
    Bundle::new(1, keys, Vec::new()).expect("one signing key")
}

pub fn http(port: u16) -> Purpose {
    Purpose::ServicePort { port, protocol: Protocol::Http }
}

pub fn execution(generation: u64) -> Execution {
    Execution {
        sandbox: Sandbox { tenant: parse("acme"), id: parse("web"), uid: parse("5f1c") },
        generation,
        worker: parse("worker-1"),
        substrate: Substrate::Process,
        activation: parse("launch-1"),
        attempt: 1,
    }
}

pub fn signed(execution: Execution, purpose: Purpose) -> Signed {
    Signed::verify(&Capability::new(execution, purpose, now()).sign(&key(1)), &bundle()).expect("a good signature")
}

pub fn record(serial: u64, generation: u64, state: RecordState) -> Record {
    Record {
        serial,
        execution: execution(generation),
        state,
        profile: Profile::default(),
        endpoint: Endpoint { bridge_socket: "/run/web.sock".into(), bridge_user: 1000, vmm_executable: "/vmm".into() },
        environment: Default::default(),
        forked_from: None,
        drain: DrainTimes {
            grace: Duration::from_secs(2),
            deadline: Duration::from_secs(10),
            hold: Duration::from_secs(30),
        },
    }
}

pub fn route(position: u64, generation: u64) -> Route {
    let execution = execution(generation);
    Route {
        position,
        sandbox: execution.sandbox.clone(),
        state: State::Running,
        placement: Some(Placement { execution, address: "127.0.0.1:7443".into(), receiver: 1 }),
        profile: Profile::default(),
        exposure: Default::default(),
        wake: Wake::Any,
        hold_until: Time::default(),
        idle: None,
    }
}

/// `right` with each field wrong in turn, and the rejection that each must get.
pub fn one_field_wrong(right: &Execution) -> Vec<(Execution, Rejection)> {
    let with = |change: fn(&mut Execution), rejection: Rejection| {
        let mut wrong = right.clone();
        change(&mut wrong);
        (wrong, rejection)
    };
    vec![
        with(|wrong| wrong.sandbox.tenant = parse("other"), Reason::Sandbox.into()),
        with(|wrong| wrong.sandbox.id = parse("other"), Reason::Sandbox.into()),
        with(|wrong| wrong.sandbox.uid = parse("other"), Reason::Sandbox.into()),
        with(|wrong| wrong.generation += 1, Mismatch::Generation.into()),
        with(|wrong| wrong.generation -= 1, Mismatch::Generation.into()),
        with(|wrong| wrong.worker = parse("other"), Mismatch::Worker.into()),
        with(|wrong| wrong.substrate = Substrate::Firecracker, Mismatch::Substrate.into()),
        with(|wrong| wrong.activation = parse("other"), Mismatch::Activation.into()),
        with(|wrong| wrong.attempt += 1, Mismatch::Attempt.into()),
    ]
}
