package peers;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Optional;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryForever;
import org.redisson.Redisson;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;
import org.redisson.config.Config;

/**
 * Redisson or Curator in the torture test. It takes the arguments and speaks the lines that
 * crates/torture/src/peers.rs describes.
 */
public final class Contender {
  /** It throws unless the lock was still held. */
  private interface Release {
    void run() throws Exception;
  }

  private interface Library {
    Optional<Release> lock(String name) throws Exception;
  }

  private Contender() {}

  public static void main(String[] args) throws Exception {
    int lease = Integer.parseInt(args[2]);
    int wait = Integer.parseInt(args[3]);
    Library library =
        args[0].equals("curator") ? curator(args[1], lease, wait) : redisson(args[1], lease, wait);
    System.out.println("ready");

    var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    for (String name = input.readLine(); name != null; name = input.readLine()) {
      String outcome = "failed";
      try {
        Optional<Release> held = library.lock(name);
        if (held.isPresent()) {
          System.out.println("held");
          input.readLine();
          held.get().run();
          outcome = "released";
        }
      } catch (Exception outage) {
        System.err.println(outage);
      }
      System.out.println(outcome);
    }
    System.exit(0);
  }

  private static Library curator(String servers, int lease, int wait) throws Exception {
    CuratorFramework curator =
        CuratorFrameworkFactory.newClient(servers, lease, lease, new RetryForever(100));
    curator.start();
    curator.blockUntilConnected();
    return name -> {
      var mutex =
          new InterProcessMutex(curator, name) {
            // Curator's own release is silent about a node that has gone.
            void releaseOrThrow() throws Exception {
              try {
                curator.delete().forPath(getLockPath());
              } finally {
                release();
              }
            }
          };
      boolean held = mutex.acquire(wait, MILLISECONDS);
      return held ? Optional.of(mutex::releaseOrThrow) : Optional.empty();
    };
  }

  private static Library redisson(String server, int lease, int wait) {
    Config config = new Config().setThreads(2).setNettyThreads(2);
    config.useSingleServer().setAddress("redis://" + server).setConnectionMinimumIdleSize(1);
    RedissonClient redisson = Redisson.create(config);
    AtomicLong owners = new AtomicLong();
    return name -> {
      // An owner for each turn, or a late unlock of one turn could end the next.
      long owner = owners.incrementAndGet();
      RLock lock = redisson.getLock(name);
      boolean held = lock.tryLockAsync(wait, lease, MILLISECONDS, owner).get();
      return held ? Optional.of(() -> lock.unlockAsync(owner).get()) : Optional.empty();
    };
  }
}
