//! A timer for a task that is polled for every request. Until it strikes, a poll is one load.

use std::pin::Pin;
use std::task::Context;

use tokio::time::{Instant, Sleep, sleep_until};

/// Only one task may poll it.
pub struct Alarm {
    timer: Pin<Box<Sleep>>,
    /// The timer has the task's waker.
    is_armed: bool,
}

impl Alarm {
    pub fn at(deadline: Instant) -> Self {
        Self { timer: Box::pin(sleep_until(deadline)), is_armed: false }
    }

    pub fn reset(&mut self, deadline: Instant) {
        self.timer.as_mut().reset(deadline);
        self.is_armed = false;
    }

    pub fn has_struck(&mut self, cx: &mut Context<'_>) -> bool {
        if self.is_armed && !self.timer.is_elapsed() {
            return false;
        }
        // With no budget left, tokio would only have the task polled again.
        self.is_armed = tokio::task::coop::has_budget_remaining();
        self.timer.as_mut().poll(cx).is_ready()
    }
}
