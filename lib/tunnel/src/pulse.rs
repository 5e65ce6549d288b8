//! Finds a peer that has died, is frozen, or does not read.

use std::task::Context;
use std::time::Duration;

use tokio::time::Instant;

use crate::Broken;
use crate::alarm::Alarm;
use crate::frame::Kind;
use crate::outbox::Outbox;

const OFTEN: Duration = Duration::from_secs(5);
const SELDOM: Duration = Duration::from_secs(60);
const PONG_WITHIN: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pings {
    Often,
    /// But often while it is in use. For a link, so that a host's idle guests are left asleep.
    Seldom,
    /// For a guest, which may be frozen for months.
    OnlyAnswer,
}

pub struct Pulse {
    pings: Pings,
    /// Absent if it sends no pings.
    alarm: Option<Alarm>,
    stage: Stage,
    /// Of the pings in one turn, only the last is answered.
    owed: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Nothing has been sent since the last pong.
    Resting,
    Due,
    Awaiting(u64),
}

impl Pulse {
    pub fn new(pings: Pings) -> Self {
        let alarm = (pings != Pings::OnlyAnswer).then(|| Alarm::at(Instant::now() + OFTEN));
        Self { pings, alarm, stage: Stage::Due, owed: None }
    }

    pub fn pinged(&mut self, number: u64) {
        self.owed = Some(number);
    }

    pub fn answered(&mut self, number: u64) {
        if let Some(alarm) = self.alarm.as_mut().filter(|_| self.stage == Stage::Awaiting(number)) {
            let (stage, wait) = if self.pings == Pings::Often { (Stage::Due, OFTEN) } else { (Stage::Resting, SELDOM) };
            self.stage = stage;
            alarm.reset(Instant::now() + wait);
        }
    }

    /// Before each write.
    pub fn poll(&mut self, cx: &mut Context<'_>, outbox: &mut Outbox) -> Result<(), Broken> {
        if let Some(number) = self.owed.take() {
            outbox.push(Kind::Pong, number, &[]);
        }
        let Some(alarm) = &mut self.alarm else { return Ok(()) };
        if self.stage == Stage::Resting && outbox.len() > 0 {
            self.stage = Stage::Due;
            alarm.reset(Instant::now() + OFTEN);
        }
        while alarm.has_struck(cx) {
            if let Stage::Awaiting(_) = self.stage {
                return Err(Broken::Silent);
            }
            let number = getrandom::u64().expect("the kernel gives random bytes");
            outbox.push(Kind::Ping, number, &[]);
            self.stage = Stage::Awaiting(number);
            alarm.reset(Instant::now() + PONG_WITHIN);
        }
        Ok(())
    }
}
