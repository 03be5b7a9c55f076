//! Redis, behind a circuit breaker.
//!
//! One failure or late answer opens the breaker. From then on requests do not wait for Redis at all:
//! only a background probe does, and it closes the breaker again.

use std::{sync::Arc, thread, time::Duration};

use redis::{
    AsyncConnectionConfig, Client, Cmd, FromRedisValue, RedisError, aio::MultiplexedConnection,
};
use tokio::sync::watch;
use vllm_inferencer::{InferenceError, Result};

use super::metrics::METRICS;

/// Every key starts with this.
pub const PREFIX: &str = "vllm_inferencer";

const ANSWER_WITHIN: Duration = Duration::from_millis(250);
const CONNECT_WITHIN: Duration = Duration::from_secs(2);
const PROBE_EVERY: Duration = Duration::from_secs(1);

enum Breaker {
    Untried,
    Closed(MultiplexedConnection),
    Open,
}

#[derive(Clone)]
pub struct Store(Arc<watch::Sender<Breaker>>);

impl Store {
    /// Connects in the background. No error quotes the URL, which may hold a password.
    pub fn open(url: &str) -> Result<Self> {
        let client = Client::open(url.trim()).map_err(|_| {
            let message = "--redis-url (or INFERENCER_REDIS_URL) must be like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS";
            InferenceError::invalid("redis_url", message)
        })?;
        let store = Self(Arc::new(watch::Sender::new(Breaker::Untried)));
        let keeper = store.clone();
        // A runtime of its own, so that a stuck name look-up cannot take the threads that encode Prompts.
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.max_blocking_threads(2).enable_all();
        thread::Builder::new().name("redis".into()).spawn(move || match runtime.build() {
            Ok(runtime) => runtime.block_on(keeper.keep_connected(&client)),
            Err(error) => keeper.trip(&error.into()),
        })?;
        Ok(store)
    }

    /// Waits for the first attempt to connect, whatever comes of it.
    pub async fn tried(&self) {
        let _ = self.0.subscribe().wait_for(|breaker| !matches!(breaker, Breaker::Untried)).await;
    }

    /// `None` if Redis is not there to say.
    pub async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Option<T> {
        let mut connection = match &*self.0.borrow() {
            Breaker::Closed(connection) => connection.clone(),
            _ => return None,
        };
        answer(command, &mut connection).await.inspect_err(|error| self.trip(error)).ok()
    }

    fn trip(&self, error: &RedisError) {
        METRICS.redis_down.set(1);
        if !matches!(self.0.send_replace(Breaker::Open), Breaker::Open) {
            tracing::warn!(
                "Redis is down or slow ({error}): this replica keeps its own limits and cache until it is back"
            );
        }
    }

    async fn keep_connected(&self, client: &Client) {
        let config = AsyncConnectionConfig::new().set_connection_timeout(Some(CONNECT_WITHIN));
        // A write, because a server that is full or read-only still answers PING.
        let mut probe = redis::cmd("SET");
        probe.arg(format!("{PREFIX}:probe")).arg(1).arg("EX").arg(10);
        let connect = async || {
            let mut connection =
                client.get_multiplexed_async_connection_with_config(&config).await?;
            answer(&script("return 1", &[]), &mut connection).await.map(|_: u8| ())?;
            answer(&probe, &mut connection).await.map(|()| connection)
        };
        loop {
            if self.ask::<()>(&probe).await.is_none() {
                match connect().await {
                    Ok(connection) => {
                        self.0.send_replace(Breaker::Closed(connection));
                        METRICS.redis_down.set(0);
                        tracing::info!("connected to Redis");
                    }
                    Err(error) => self.trip(&error),
                }
            }
            tokio::time::sleep(PROBE_EVERY).await;
        }
    }
}

/// The time limit covers the wait for room in the connection's queue too.
async fn answer<T: FromRedisValue>(
    command: &Cmd,
    connection: &mut MultiplexedConnection,
) -> Result<T, RedisError> {
    let late = |_| Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into());
    tokio::time::timeout(ANSWER_WITHIN, command.query_async(connection)).await.unwrap_or_else(late)
}

/// A Lua script on these `keys`, with `now` as the milliseconds on Redis's own clock. Add its arguments.
pub fn script(body: &str, keys: &[&str]) -> Cmd {
    const NOW: &str =
        "local time = redis.call('TIME') local now = time[1] * 1000 + math.floor(time[2] / 1000)";
    let mut command = redis::cmd("EVAL");
    command.arg(format!("{NOW}\n{body}")).arg(keys.len());
    keys.iter().for_each(|key| _ = command.arg(format!("{PREFIX}:{key}")));
    command
}
