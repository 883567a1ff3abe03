//! docs/run-once.md

use std::cell::Cell;
use std::future::pending;
use std::time::Duration;

use fencepost::once::{Begun, IfInterrupted, State};
use fencepost::{Client, ErrorKind, Outcome};

type AppError = fencepost::Error;

struct Payment {
    id: String,
    account: String,
    amount: u64,
}

#[derive(Default)]
struct Wallet {
    balance: Cell<u64>,
    hangs: Cell<bool>,
    was_asked: Cell<bool>,
}

impl Wallet {
    async fn credit(&self, payment: &Payment) -> Result<u64, AppError> {
        if self.hangs.take() {
            pending::<()>().await;
        }
        self.balance.set(self.balance.get() + payment.amount);
        Ok(self.balance.get())
    }
}

fn payment(amount: u64) -> Payment {
    Payment { id: "payment-7".into(), account: "ana".into(), amount }
}

#[allow(clippy::needless_borrow)]
async fn recharge(client: &Client, wallet: &Wallet, payment: Payment) -> Result<String, AppError> {
    let outcome = client
        .once("recharge", &payment.id)
        .fingerprint(&(&payment.account, payment.amount))
        .if_interrupted(IfInterrupted::Retry)
        .run(async |attempt| {
            if attempt.after_interruption() {
                // An earlier run stopped midway. Ask the wallet whether it applied.
                wallet.was_asked.set(true);
            }
            let balance = wallet.credit(&payment).await?;
            Ok::<_, AppError>(balance)
        })
        .await?;

    Ok(match outcome {
        Outcome::Ran(balance) => format!("credited; now {balance}"),
        Outcome::Replayed(balance) => format!("a duplicate; it was {balance}"),
    })
}

#[tokio::test]
async fn the_recharge_credits_once() -> Result<(), AppError> {
    let (client, wallet) = (Client::connect("memory:").await?, Wallet::default());
    assert_eq!(recharge(&client, &wallet, payment(500)).await?, "credited; now 500");
    assert_eq!(recharge(&client, &wallet, payment(500)).await?, "a duplicate; it was 500");
    let another = recharge(&client, &wallet, payment(1)).await.unwrap_err();
    assert_eq!(another.kind(), ErrorKind::FingerprintMismatch);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn after_an_interruption() -> Result<(), AppError> {
    let (client, wallet) = (Client::connect("memory:").await?, Wallet::default());
    wallet.hangs.set(true);
    let dropped = recharge(&client, &wallet, payment(500));
    assert!(tokio::time::timeout(Duration::from_secs(1), dropped).await.is_err());

    let once = client.once("recharge", "payment-7").if_interrupted(IfInterrupted::Refuse);
    let refused = once.run(async |_| Ok::<_, AppError>(0)).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::OutcomeUnknown);

    assert_eq!(recharge(&client, &wallet, payment(500)).await?, "credited; now 500");
    assert!(wallet.was_asked.get());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn options_and_calls() -> Result<(), AppError> {
    let client = Client::connect("memory:").await?;
    let (minute, work) = (Duration::from_secs(60), async |_| Ok::<_, AppError>(2));
    let once = || client.once("mail", "7").keep(minute).label("welcome");

    let Begun::Claimed(claim) = once().begin::<u8>().await? else { panic!("a new key") };
    assert!(once().try_run(work).await?.is_none());
    assert_eq!(once().timeout(minute).run(work).await.unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!(once().record().await?.unwrap().state(), State::Running);
    let lock = client.status(once().lock_name()?).await?;
    assert_eq!(lock.holders[0].label.as_deref(), Some("welcome"));
    claim.fail().await?;

    let Begun::Claimed(claim) = once().begin::<u8>().await? else { panic!("it failed") };
    claim.finish(&1).await?;
    assert_eq!(once().record().await?.unwrap().result()?, Some(1));
    assert!(once().forget().await?);
    assert!(matches!(once().run(work).await?, Outcome::Ran(2)));
    tokio::time::sleep(2 * minute).await;
    assert!(matches!(once().run(work).await?, Outcome::Ran(2)));
    Ok(())
}
