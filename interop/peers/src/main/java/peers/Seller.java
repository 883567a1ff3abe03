package peers;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;

/**
 * Sells under a lock for each buyer, with a thread for each. It takes the arguments and speaks the
 * lines that bench/src/sale/seller.rs describes.
 */
public final class Seller {
  // Only the lock's holder sells, so one connection is as good as a pool.
  private final Connection database;
  private final PreparedStatement read;
  private final PreparedStatement write;
  private final PreparedStatement order;

  private Seller(URI url) throws SQLException {
    String[] login = url.getUserInfo().split(":");
    String address = "jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath();
    database = DriverManager.getConnection(address, login[0], login[1]);
    database.setAutoCommit(false);
    read = database.prepareStatement("SELECT items FROM sale_stock WHERE id = 1");
    write = database.prepareStatement("UPDATE sale_stock SET items = ? WHERE id = 1");
    order = database.prepareStatement("INSERT INTO sale_orders (item, buyer) VALUES (1, ?)");
  }

  public static void main(String[] args) throws Exception {
    // The libraries' threads would keep a seller that has failed alive.
    Thread.currentThread()
        .setUncaughtExceptionHandler(
            (thread, error) -> {
              error.printStackTrace();
              System.exit(1);
            });
    var locks = Worker.connect(args[0], args[1]);
    Seller seller = new Seller(URI.create(args[2]));
    int buyers = Integer.parseInt(args[3]);
    System.out.println("ready");

    ExecutorService threads = Executors.newFixedThreadPool(buyers);
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      long end = System.nanoTime() + Long.parseLong(line) * 1_000_000;
      List<Callable<String>> loops = new ArrayList<>();
      for (int next = 0; next < buyers; next++) {
        long buyer = next;
        // Threads that share one of Curator's mutexes all wake at each hand-off.
        Worker.Mutex stock = locks.apply(args[0] + "-stock");
        loops.add(() -> seller.repeat(stock, buyer, end));
      }
      StringBuilder waits = new StringBuilder();
      for (Future<String> loop : threads.invokeAll(loops)) {
        waits.append(loop.get());
      }
      System.out.println(waits);
    }
    System.exit(0);
  }

  private String repeat(Worker.Mutex stock, long buyer, long end) throws Exception {
    StringBuilder waits = new StringBuilder();
    do {
      long asked = System.nanoTime();
      stock.lock().run();
      try {
        sell(buyer);
      } finally {
        stock.unlock().run();
      }
      waits.append((System.nanoTime() - asked) / 1000).append(' ');
    } while (System.nanoTime() < end);
    return waits.toString();
  }

  private synchronized void sell(long buyer) throws SQLException {
    try (ResultSet row = read.executeQuery()) {
      if (!row.next() || row.getLong(1) < 1) {
        throw new SQLException("sold out");
      }
      write.setLong(1, row.getLong(1) - 1);
    }
    write.executeUpdate();
    order.setLong(1, buyer);
    order.executeUpdate();
    database.commit();
  }
}
