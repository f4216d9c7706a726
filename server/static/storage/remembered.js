// Conveniences in Web Storage, which a browser may have barred or filled. The page works without them.

export function remembered(storage, key) {
  const attempt = (work) => {
    try {
      return work(window[storage]);
    } catch {
      return null;
    }
  };
  return {
    get: () => attempt((store) => JSON.parse(store.getItem(key))),
    set: (value) => attempt((store) => store.setItem(key, JSON.stringify(value))),
  };
}
