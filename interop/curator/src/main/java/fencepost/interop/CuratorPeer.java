package fencepost.interop;

import java.io.Closeable;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.Scanner;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.leader.LeaderSelector;
import org.apache.curator.framework.recipes.leader.LeaderSelectorListenerAdapter;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.framework.recipes.locks.Revoker;
import org.apache.curator.retry.RetryNTimes;

/**
 * Curator's locks, driven by one command a line, each answered by one line. KIND is mutex, read or
 * write. All run on one thread, since Curator's locks belong to a thread.
 *
 * <pre>
 * lock KIND PATH          held
 * try KIND PATH           held | busy
 * unlock KIND PATH        released
 * token KIND PATH         the czxid of the first node in the queue
 * revoke KIND PATH        revoked, having asked every participant to let go
 * count KIND PATH FILE N  counted, having raised the number in FILE N times under the lock
 * </pre>
 *
 * <p>KIND may also be latch or selector, for lock and unlock only: to lead, and to resign.
 *
 * <p>Arguments: the connect string, then a namespace if one is wanted.
 */
public final class CuratorPeer {
  private final CuratorFramework curator;
  private final Map<String, InterProcessMutex> mutexes = new HashMap<>();
  private final Map<String, InterProcessReadWriteLock> readWriteLocks = new HashMap<>();
  private final Map<String, Closeable> leaderships = new HashMap<>();

  private CuratorPeer(CuratorFramework curator) {
    this.curator = curator;
  }

  public static void main(String[] args) throws Exception {
    System.setProperty("org.slf4j.simpleLogger.defaultLogLevel", "warn");
    try (CuratorFramework curator =
            CuratorFrameworkFactory.builder()
                .connectString(args[0])
                .namespace(args.length > 1 ? args[1] : null)
                .retryPolicy(new RetryNTimes(20, 100))
                .build();
        Scanner input = new Scanner(System.in, StandardCharsets.UTF_8)) {
      curator.start();
      curator.blockUntilConnected();
      CuratorPeer peer = new CuratorPeer(curator);
      System.out.println("ready");
      while (input.hasNextLine()) {
        System.out.println(peer.obey(input.nextLine().split(" ")));
      }
    }
  }

  private String obey(String[] words) throws Exception {
    if (words[1].equals("latch") || words[1].equals("selector")) {
      return elect(words[0], words[1], words[2]);
    }
    InterProcessMutex lock = lock(words[1], words[2]);
    switch (words[0]) {
      case "lock":
        lock.acquire();
        return "held";
      case "try":
        return lock.acquire(0, TimeUnit.MILLISECONDS) ? "held" : "busy";
      case "unlock":
        lock.release();
        return "released";
      case "token":
        String first = lock.getParticipantNodes().iterator().next();
        return Long.toString(curator.checkExists().forPath(first).getCzxid());
      case "revoke":
        for (String node : lock.getParticipantNodes()) {
          Revoker.attemptRevoke(curator, node);
        }
        return "revoked";
      case "count":
        count(lock, Path.of(words[3]), Integer.parseInt(words[4]));
        return "counted";
      default:
        throw new IllegalArgumentException("unknown command " + words[0]);
    }
  }

  private String elect(String verb, String kind, String path) throws Exception {
    switch (verb) {
      case "lock":
        leaderships.put(path, kind.equals("latch") ? leadByLatch(path) : leadBySelector(path));
        return "held";
      case "unlock":
        leaderships.remove(path).close();
        return "released";
      default:
        throw new IllegalArgumentException("unknown command " + verb);
    }
  }

  private Closeable leadByLatch(String path) throws Exception {
    LeaderLatch latch = new LeaderLatch(curator, path, "java");
    latch.start();
    latch.await();
    return latch;
  }

  private Closeable leadBySelector(String path) throws InterruptedException {
    CountDownLatch leads = new CountDownLatch(1);
    CountDownLatch resigns = new CountDownLatch(1);
    LeaderSelector selector =
        new LeaderSelector(
            curator,
            path,
            new LeaderSelectorListenerAdapter() {
              @Override
              public void takeLeadership(CuratorFramework client) throws InterruptedException {
                leads.countDown();
                resigns.await();
              }
            });
    selector.setId("java");
    selector.start();
    leads.await();
    return resigns::countDown;
  }

  private InterProcessMutex lock(String kind, String path) {
    if (kind.equals("mutex")) {
      return mutexes.computeIfAbsent(path, key -> new InterProcessMutex(curator, key));
    }
    InterProcessReadWriteLock both =
        readWriteLocks.computeIfAbsent(path, key -> new InterProcessReadWriteLock(curator, key));
    return kind.equals("read") ? both.readLock() : both.writeLock();
  }

  private static void count(InterProcessMutex lock, Path file, int times) throws Exception {
    for (int i = 0; i < times; i++) {
      lock.acquire();
      try {
        long seen = Long.parseLong(Files.readString(file));
        // Long enough that a second holder would lose an update.
        Thread.sleep(1);
        Files.writeString(file, Long.toString(seen + 1));
      } finally {
        lock.release();
      }
    }
  }
}
